#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <vector>

#include "ops/support/thread.h"

namespace smalti::internal::inline ops {

/// While one lives, this thread rounds to nearest, keeps subnormals and traps nothing, whatever
/// mode the caller or another library has set.
class StandardFloatMode {
 public:
  StandardFloatMode();
  ~StandardFloatMode();
  StandardFloatMode(const StandardFloatMode&) = delete;

 private:
  uint64_t saved_;
};

/// The threads that share a job. Each thread starts on its own contiguous share, so successive jobs
/// meet the same caches, and then takes from the ends of the others'. A job waits only for the
/// threads that took a part of it, never for one that is asleep or has lost its core.
///
/// One thread at a time may use a pool. Its workers are in the StandardFloatMode.
class ThreadPool {
 public:
  /// Does the tasks [begin, end); `thread` is 0 for the caller. May not throw.
  using Body = void (*)(const void* context, int thread, int64_t begin, int64_t end);

  /// `threads` includes the caller. The others have the `role`.
  explicit ThreadPool(int threads, const ThreadRole& role = {"smalti-helper"});
  ~ThreadPool();

  /// Threads that wait spin from `wake` until shortly after `rest`, and sleep otherwise.
  void wake();
  void rest();

  /// Returns when all the tasks are done.
  void run(int64_t tasks, Body body, const void* context);
  /// The same for a callable that takes the thread and the range.
  template <class Callable>
  void run(int64_t tasks, const Callable& callable) {
    const Body body = [](const void* context, int thread, int64_t begin, int64_t end) {
      (*static_cast<const Callable*>(context))(thread, begin, end);
    };
    run(tasks, body, &callable);
  }

 private:
  /// Units of the job that nobody has taken yet.
  struct alignas(8) Range {
    uint32_t begin;
    uint32_t end;
  };
  struct alignas(128) Share {
    std::atomic<Range> left;
  };
  struct Job {
    Body body;
    const void* context;
    int64_t tasks;
    int64_t tasksPerUnit;
  };

  void serve(int thread);
  uint32_t awaitChange(uint32_t seen);
  void takePart(int thread);
  void stop();

  std::vector<Share> shares_;
  /// Read only by a thread that holds a part of it, which keeps it from being replaced.
  alignas(128) Job job_{};
  std::atomic<uint32_t> generation_ = 0;
  std::atomic<bool> awake_ = false;
  std::atomic<bool> stopping_ = false;
  alignas(128) std::atomic<int64_t> unitsLeft_ = 0;
  std::list<Thread> workers_;
};

}  // namespace smalti::internal::inline ops
