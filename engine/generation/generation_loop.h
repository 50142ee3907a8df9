#pragma once

#include <condition_variable>
#include <random>

#include "engine/generation/decoder_runner.h"
#include "engine/generation/scheduler.h"
#include "ops/support/thread.h"

namespace smalti::internal::engine {

/// The thread that gives a scheduler's steps to a decoder, and what other threads may ask
/// meanwhile. Its functions are those of smalti::Generator.
///
/// On a GPU it launches each step before it waits for the last, so that the device never waits for
/// the host. A CPU has finished a step when the launch returns, so there it would only delay
/// tokens.
class GenerationLoop {
 public:
  explicit GenerationLoop(DecoderRunner runner);
  ~GenerationLoop() { stop(); }

  /// Only what does not change may be read from it.
  const DecoderRunner& runner() const { return runner_; }
  /// False in the child of a fork, which has no such thread, and may not even destroy this.
  bool isInItsProcess() const { return process_.isCurrent(); }

  GeneratorStatistics statistics() const;
  RequestId submit(GenerationRequest request);
  std::vector<TokenEvent> wait(std::optional<std::chrono::nanoseconds> timeout);
  void cancel(RequestId request);
  void setMask(RequestId request, std::span<const uint32_t> mask);
  void close();

 private:
  void checkProcess() const;
  std::unique_lock<std::mutex> locked() const;
  void run();
  void stop();
  /// Does `work` for a step, and if that throws, ends the step's requests with the error.
  bool succeeds(const Batch& batch, const std::function<void()>& work);

  DecoderRunner runner_;
  Process process_;
  std::once_flag joined_;

  /// Guards the next four.
  mutable std::mutex mutex_;
  /// Signalled when there may be a step to run, or an event to take.
  std::condition_variable changed_;
  Scheduler scheduler_;
  std::mt19937_64 seeds_;
  bool closed_ = false;

  Thread thread_;
};

}  // namespace smalti::internal::engine
