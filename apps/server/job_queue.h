#pragma once

#include <smalti/tensor.h>

#include <condition_variable>
#include <list>
#include <mutex>
#include <stop_token>

#include "settings.h"

namespace smalti::server {

/// What came of one request: its outputs, or else a failure.
struct Outcome {
  std::vector<Tensor> outputs;
  std::shared_ptr<const void> owner;  ///< Of their memory
  std::exception_ptr failure;
};

struct Job {
  std::vector<Tensor> inputs;
  /// Called once, on a worker's thread, which it must not hold up; or never, if it is cancelled.
  std::function<void(Outcome)> done;
  std::stop_token cancellation;
  /// The first dimension of every input, if it may be joined with others; or else zero.
  int64_t rows = 0;
  Clock::time_point arrival = Clock::now();

  bool isCancelled() const { return cancellation.stop_requested(); }
};

/// The requests that wait for one model. Any number of threads may use it.
class JobQueue {
 public:
  JobQueue(int mostJobs, int64_t mostRows, Clock::duration delay)
      : mostJobs_(mostJobs), mostRows_(mostRows), delay_(delay) {}

  /// Throws a Refusal if the queue is full.
  void push(Job job);

  /// The oldest job, and those that can join it, once they fill a batch or it has waited for the
  /// delay. Empty only when the queue is closed and has none left.
  std::vector<Job> takeBatch();

  /// Takes out the jobs that are cancelled.
  std::list<Job> takeCancelled();

  void close();
  int64_t size() const;

 private:
  using Jobs = std::list<Job>;

  /// Returns whether the batch is as large as it can become.
  bool findBatch(std::vector<Jobs::iterator>& batch);

  const int mostJobs_;
  const int64_t mostRows_;
  const Clock::duration delay_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Jobs jobs_;
  bool closed_ = false;
};

}  // namespace smalti::server
