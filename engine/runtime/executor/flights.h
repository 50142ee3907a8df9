#pragma once

#include <deque>
#include <map>

#include "codegen/tile/program.h"
#include "engine/runtime/executor/lane.h"
#include "engine/runtime/plan/fusion.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

/// A submitted or enqueued run renews the states before anyone knows that its data was bad. This
/// remembers that.
struct Spoilage {
  std::string message;  ///< Empty while the states are sound

  explicit operator bool() const { return !message.empty(); }
  void blame(std::string_view fault) {
    message = fmt::format("the states must be reset, since an earlier run failed: {}", fault);
  }
  void check() const {
    if (*this) ops::invalidInput("{}", message);
  }
};

/// The pinned words in which one graph's kernels report bad data: for each flight, one for each
/// kernel.
class FaultWords {
 public:
  /// The kernels outlive it.
  FaultWords(const Device& device, const std::vector<KernelOutline>& kernels);

  std::span<codegen::Fault> of(size_t flight) const;
  /// A word that nothing reads.
  codegen::Fault* spare() const;
  /// Describes the first that is set; empty if none is.
  std::string first(size_t flight) const;

 private:
  const std::vector<KernelOutline>& kernels_;
  Memory memory_;
};

/// A session's queue, and the runs that are under way on it. Each travels in a flight: the first is
/// for those that the caller waits for or enqueues, and the others for submitted ones.
///
/// A run starts with `begin`, and ends with one of `complete`, `submitted`, `enqueued` and
/// `abandon`.
class Flights {
 public:
  /// The first, and one each being uploaded, computed and downloaded.
  static constexpr size_t most = 4;

  enum class Manner : uint8_t { Awaited, Submitted, Enqueued };

  /// Give it `spoilage` if each run starts from the states that the last left. Both outlive it.
  Flights(const Device& device, Spoilage* spoilage);

  const Device& device() const { return device_; }
  Queue& queue() const { return *queue_; }

  /// With too many submitted runs under way, another first completes the oldest.
  void begin(Manner manner);
  /// Completes the other runs that have yet to write any of this host memory.
  void awaitWriters(TensorViews tensors);
  /// For the run's transfers. Throws if the states are spoilt.
  Lane& lane();
  /// Where the kernels of a graph that the run is about to launch report. `words` must live until
  /// the next `drain`.
  codegen::Fault* watch(const FaultWords& words);
  bool hasLaunched() const { return launches_ > 0; }
  /// Waits for all that is queued, and throws if the run has met bad data.
  void settle();
  /// Between two graphs: settles if the run is known to have failed, or the host is far ahead.
  void pace();

  /// Waits for the run, and describes any bad data.
  std::string complete();
  /// Gives its ticket. They count from 1.
  uint64_t submitted();
  void enqueued();
  /// Waits for what a run that failed has started, which may be using the caller's memory.
  void abandon();

  /// Completes a submitted run, and reports any fault in its data.
  void wait(uint64_t ticket);
  /// Completes every run. `finish` then reports the first fault that has not been reported.
  void drain();
  void finish();
  /// Completes every run, and frees the buffers that their tensors went through.
  void release();

 private:
  struct Flight {
    Lane lane;
    size_t number;
    std::vector<const FaultWords*> watched;
    uint64_t ticket = 0;  ///< Of the submitted run that it carries, if any
    /// Its place among the submitted and enqueued runs, from 1; or zero if it carries none.
    uint64_t order = 0;

    std::string fault() const;
    /// Also clears the words, so its kernels must have ended.
    std::string takeFault();
  };

  Flight& addFlight();
  Flight& idleFlight();
  /// Waits for a flight's run, and keeps any fault for `wait` under its ticket.
  void land(Flight& flight);
  void report(uint64_t ticket);

  const Device& device_;
  Spoilage* spoilage_;
  std::unique_ptr<Queue> queue_;
  std::deque<Flight> flights_;
  uint64_t lastOrder_ = 0;
  uint64_t lastTicket_ = 0;
  std::map<uint64_t, std::string> unreported_;

  // Of the run that has begun.
  Flight* current_;
  Manner manner_ = Manner::Awaited;
  bool hasStarted_ = false;
  int64_t launches_ = 0;
};

}  // namespace smalti::internal::engine
