#pragma once

// The threads that run CPU kernels. Spinning threads that outnumber the cores wait for one
// another's time slices, so all the models of a process draw on one supply: with 16 cores, four
// runs of four threads go side by side, and a fifth waits until one of them ends.

#include <condition_variable>
#include <list>
#include <mutex>

#include "engine/devices/device.h"
#include "engine/devices/thread_pool.h"
#include "engine/support/cores.h"

namespace smalti::engine {

/// The same number of bytes for each of some threads. It only grows.
class Scratch {
 public:
  void reserve(std::span<const Launch> launches, int threads);
  std::byte* of(int thread) const { return memory_.get() + thread * bytesEach_; }

 private:
  Memory memory_;
  int64_t bytesEach_ = -1;
};

struct Crew {
  Crew(int threads, const Processors& processors) : threads(threads), pool(threads, processors) {}
  int threads;
  ThreadPool pool;
  Scratch scratch;
};

/// The crews that run on one set of processors. Any thread may use it.
class Crews {
 public:
  /// Those of the calling thread's affinity mask. They end with their last user.
  static std::shared_ptr<Crews> ofThisThread();
  Crews(Processors processors, int cores) : processors_(std::move(processors)), cores_(cores) {}

  /// A crew that is awake, and the holder's alone.
  class Turn {
   public:
    /// Waits, behind those who asked earlier, until that many cores are free; or all are.
    Turn(Crews& crews, int threads);
    ~Turn();
    Turn(const Turn&) = delete;
    Crew& crew() { return held_.front(); }

   private:
    Crews& crews_;
    std::list<Crew> held_;
  };

 private:
  const Processors processors_;
  const int cores_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int busyThreads_ = 0;
  uint64_t asked_ = 0;
  uint64_t admitted_ = 0;
  std::list<Crew> idle_;  ///< The last to be used comes first, since it may still be awake
};

}  // namespace smalti::engine
