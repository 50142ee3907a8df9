#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <map>
#include <optional>
#include <tuple>

#include "engine/api/common/namespaces.h"
#include "ops/support/exit.h"
#include "ops/support/thread.h"

#include "smalti/session.h"

namespace smalti::detail {

/// A session's submitted runs, and the thread that does those that the caller cannot.
///
/// Each run is started and later ended, in the order of the tickets. A GPU works by itself between
/// the two, so the caller does both. A CPU does all the work in the start, and a callback needs
/// someone to wait for the end, so those runs are handed to the thread. The session's runner
/// belongs to the thread until it has ended them all, so a run that is submitted meanwhile is
/// handed over too.
///
///   tickets   1 2 3 | 4 | 5 | 6
///                   ^ `retired_`: up to here their places are free
///                       ^ `ended_`
///                           ^ `started_`
///                               ^ `given_`, and `handed_` too if run 6 is the thread's
///
/// The two threads share no lock: each writes a place only before it moves a counter past it.
class Submitter {
 public:
  struct Request {
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    RunOptions options;
    Completion onDone;
  };

  /// What is done for each run.
  class Steps {
   public:
    /// Gives a number for `end`.
    virtual uint64_t start(const Request& request) = 0;
    virtual void end(uint64_t run) = 0;

   protected:
    ~Steps() = default;
  };

  /// `overlaps` says whether a run that has started goes on by itself.
  Submitter(Steps& steps, bool overlaps) : steps_(steps), overlaps_(overlaps) {}
  ~Submitter() { stopThread(); }

  /// The next run's, to be filled in. With three under way, this first completes the oldest.
  Request& next();
  /// Submits that request. If this throws, there is no such run.
  uint64_t submit();
  /// Completes the runs up to that one, and throws its failure, once.
  void wait(uint64_t ticket);
  bool hasRunsUnderWay() const { return retired_ < given_; }
  /// Completes every run, and reports nothing.
  void drain();
  /// Throws the first failure that has not been thrown.
  void reportFirst();
  /// Completes every run, and ends the thread until another needs it.
  void rest();

  /// Returns once the caller may use the runner.
  void awaitThread() {
    if (isThreadBusy()) awaitEnd(handed_);
  }

  /// Before what holds this is destroyed, waits for the thread. Where it cannot, it takes `owner`
  /// instead: in a callback, for the thread to destroy later, and in a child that was forked from
  /// under the thread, for good.
  template <class Owner>
  void close(std::unique_ptr<Owner>& owner) {
    if (isOwnThread()) {
      estate_ = std::move(owner);
    } else if (isCutOff()) {
      std::ignore = owner.release();
    } else {
      stopThread();
    }
  }

 private:
  struct Run : Request {
    ops::ExitWatch exit;
    uint64_t number = 0;  ///< From Steps::start
    std::exception_ptr failure;

    /// Lets go of all that is the caller's, and keeps the room.
    void forget();
  };

  Run& runOf(uint64_t ticket) { return runs_[ticket % runs_.size()]; }
  bool isThreadBusy() const { return ended_ < handed_; }
  bool isOwnThread() const;
  bool isCutOff() const { return isThreadBusy() && !thread_->isInItsProcess(); }
  void checkCaller() const;

  void start(Run& run);
  void endOldest();
  void awaitEnd(uint64_t ticket);
  void completeUpTo(uint64_t ticket);
  void stopThread();
  void serve(uint64_t done);

  Steps& steps_;
  const bool overlaps_;
  std::array<Run, 3> runs_;

  // The caller's.
  uint64_t given_ = 0;
  uint64_t retired_ = 0;
  std::map<uint64_t, std::exception_ptr> unreported_;
  std::optional<ops::Thread> thread_;
  std::atomic<uint64_t> handed_ = 0;

  // Whoever's that has the runner.
  uint64_t started_ = 0;
  std::atomic<uint64_t> ended_ = 0;

  std::shared_ptr<void> estate_;  ///< The thread's
};

}  // namespace smalti::detail
