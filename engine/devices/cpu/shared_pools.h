#pragma once

// The threads that run CPU kernels and copy tensors for a GPU. Spinning threads that outnumber the
// cores wait for one another's time slices, so all the models of a process draw on one supply: with
// 16 cores, four runs of four threads go side by side, and a fifth waits until one of them ends.

#include <atomic>
#include <list>
#include <mutex>

#include "engine/devices/cpu/scratch.h"
#include "ops/support/cores.h"
#include "ops/support/thread_pool.h"

namespace smalti::internal::engine {

struct SharedPool {
  SharedPool(int threads, const Processors& processors)
      : threads(threads), pool(threads, {"smalti-run", processors}) {}
  int threads;
  ThreadPool pool;
  Scratch scratch;
};

/// The pools that run on one set of processors. Any thread may use it, also after a fork.
class SharedPools {
  struct Supply;

 public:
  /// Those of the calling thread's affinity mask. They end with their last user.
  static std::shared_ptr<SharedPools> ofThisThread();
  SharedPools(Processors processors, int cores);
  ~SharedPools();

  int cores() const { return cores_; }

  /// Frees the scratch of every pool in the process that no run is using.
  static void releaseIdleScratch();

  /// A pool that is awake, and the holder's alone.
  class Turn {
   public:
    /// Waits, behind those who asked earlier, until that many cores are free; or all are. A run
    /// can be stopped while it waits.
    Turn(SharedPools& pools, int threads);
    /// Does not wait, and so may be empty.
    Turn(SharedPools& pools, int threads, std::try_to_lock_t);
    ~Turn();
    Turn(const Turn&) = delete;
    explicit operator bool() const { return !held_.empty(); }
    SharedPool& shared() { return held_.front(); }

   private:
    void take(const SharedPools& pools, int threads, std::unique_lock<std::mutex>& lock);

    Supply& supply_;
    std::list<SharedPool> held_;
  };

 private:
  /// This process's own.
  Supply& supply();

  const Processors processors_;
  const int cores_;
  /// Owned. A child abandons its parent's, whose threads it can neither use nor join.
  std::atomic<Supply*> supply_;
};

}  // namespace smalti::internal::engine
