#include "ops/support/fork.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto longestWait = std::chrono::minutes(1);

/// Counts the threads that delay forks and, in units of `oneFork`, the forks under way. A thread
/// may join others that delay, since they may be waiting for it; but once none is left, none can
/// start.
constinit std::atomic<int> gate = 0;
constexpr int oneFork = 1 << 20;
constinit thread_local int delaysOfThisThread = 0;

// Only a child that has one thread yet writes these.
constinit int generation = 0;
constinit bool threadsWereCutOff = false;

int delayingThreads() { return gate % oneFork; }

void beginDelay() {
  if (delaysOfThisThread++ > 0) return;
  for (int seen = gate;;) {
    if (seen > 0 && seen % oneFork == 0) {
      gate.wait(seen);
      seen = gate;
    } else if (gate.compare_exchange_weak(seen, seen + 1)) {
      return;
    }
  }
}

void endDelay() {
  if (--delaysOfThisThread == 0) --gate;
}

void beforeFork() {
  gate += oneFork;
  if (delaysOfThisThread > 0) return;  // A driver or a callback forks, to run a program
  const Clock::time_point deadline = Clock::now() + longestWait;
  while (delayingThreads() > 0 && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

void afterForkInParent() {
  gate -= oneFork;
  gate.notify_all();
}

void afterForkInChild() {
  const int survivors = delaysOfThisThread > 0 ? 1 : 0;
  threadsWereCutOff |= delayingThreads() > survivors;
  gate = survivors;
  ++generation;
}

[[gnu::constructor]] void watchForks() {
  pthread_atfork(beforeFork, afterForkInParent, afterForkInChild);
}

}  // namespace

Process::Process() : generation_(generation) {}
bool Process::isCurrent() const { return generation_ == generation; }

ForkDelay::ForkDelay() { beginDelay(); }
ForkDelay::~ForkDelay() { endDelay(); }

void ForkSafeMutex::lock() {
  beginDelay();
  if (mutex_.try_lock()) return;
  if (threadsWereCutOff) {
    endDelay();
    unsupported("this process was forked in the middle of a compilation; load the model again");
  }
  mutex_.lock();
}

void ForkSafeMutex::unlock() {
  mutex_.unlock();
  endDelay();
}

}  // namespace smalti::internal::inline ops
