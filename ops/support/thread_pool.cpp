#include "ops/support/thread_pool.h"

#include <algorithm>
#include <chrono>

namespace smalti::internal::inline ops {
namespace {

using Clock = std::chrono::steady_clock;

/// Long enough to bridge back-to-back runs, since waking costs tens of microseconds.
constexpr auto lingering = std::chrono::microseconds(100);

#ifdef __aarch64__
/// FPCR, with FZ, FZ16, the rounding mode and every trap clear.
constexpr uint64_t standardFloatMode = 0;
uint64_t floatMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void setFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("isb"); }
#else
/// MXCSR, with every exception masked, and FTZ, DAZ and the rounding mode clear.
constexpr uint64_t standardFloatMode = 0x1F80;
uint64_t floatMode() { return __builtin_ia32_stmxcsr(); }
void setFloatMode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
void relax() { __builtin_ia32_pause(); }
#endif

/// Offers the core now and then, in case the thread that we wait for needs it. Says when it did.
bool pause(int& spins) {
  constexpr int spinsPerYield = 512;
  relax();
  if (++spins < spinsPerYield) return false;
  spins = 0;
  std::this_thread::yield();
  return true;
}

}  // namespace

StandardFloatMode::StandardFloatMode() : saved_(floatMode()) { setFloatMode(standardFloatMode); }
StandardFloatMode::~StandardFloatMode() { setFloatMode(saved_); }

ThreadPool::ThreadPool(int threads, const ThreadRole& role) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back(role, [this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  wake();
  for (Thread& worker : workers_) worker.join();
}

void ThreadPool::wake() {
  awake_ = true;
  ++generation_;
  generation_.notify_all();
}

void ThreadPool::rest() { awake_ = false; }

void ThreadPool::run(int64_t tasks, Body body, const void* context) {
  const int64_t tasksPerUnit = tasks / (int64_t{1} << 30) + 1;
  const int64_t units = (tasks + tasksPerUnit - 1) / tasksPerUnit;
  const int64_t threads = std::ssize(shares_);
  job_ = {body, context, tasks, tasksPerUnit};
  unitsLeft_.store(units, std::memory_order_relaxed);
  const auto boundary = [&](int64_t thread) {
    return static_cast<uint32_t>((units * thread + threads - 1) / threads);
  };
  for (int64_t thread = 0; thread < threads; ++thread) {
    shares_[thread].left.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  ++generation_;
  takePart(0);
  for (int spins = 0; unitsLeft_.load(std::memory_order_acquire) != 0;) {
    if (pause(spins) && !awake_) std::this_thread::sleep_for(lingering);
  }
}

void ThreadPool::takePart(int thread) {
  int64_t done = 0;
  for (size_t step = 0; step < shares_.size(); ++step) {
    std::atomic<Range>& share = shares_[(thread + step) % shares_.size()].left;
    for (Range left = share.load(); left.begin < left.end;) {
      const uint32_t count = (left.end - left.begin + 2) / 3;
      const Range part =
          step == 0 ? Range{left.begin, left.begin + count} : Range{left.end - count, left.end};
      const Range rest = step == 0 ? Range{part.end, left.end} : Range{left.begin, part.begin};
      if (!share.compare_exchange_weak(left, rest)) continue;
      job_.body(job_.context, thread, part.begin * job_.tasksPerUnit,
                std::min(part.end * job_.tasksPerUnit, job_.tasks));
      done += count;
      left = rest;
    }
  }
  if (done > 0) unitsLeft_.fetch_sub(done, std::memory_order_release);
}

uint32_t ThreadPool::awaitChange(uint32_t seen) {
  Clock::time_point lastAwake = Clock::now();
  for (int spins = 0; generation_.load() == seen;) {
    if (!pause(spins)) continue;
    if (awake_) {
      lastAwake = Clock::now();
    } else if (Clock::now() - lastAwake > lingering) {
      generation_.wait(seen);
    }
  }
  return generation_.load();
}

void ThreadPool::serve(int thread) {
  const StandardFloatMode mode;
  for (uint32_t seen = 0; !stopping_;) {
    seen = awaitChange(seen);
    takePart(thread);
  }
}

}  // namespace smalti::internal::inline ops
