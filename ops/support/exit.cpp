#include "ops/support/exit.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

namespace smalti::internal::inline ops {
namespace {

/// Goes up when `exit` starts to wait and when it stops, so it is odd in between.
constinit std::atomic<int> phase = 0;
constinit std::atomic<int> delays = 0;
constinit thread_local int delaysOfThisThread = 0;

/// No static object may end under the work, even one that the work itself has made. `exit` destroys
/// the calling thread's own objects before any of those, so the main thread has one that waits.
struct Guard {
  ~Guard() {
    ++phase;
    for (int seen = delays; seen > delaysOfThisThread; seen = delays) delays.wait(seen);
    ++phase;
  }
};
const Guard forOtherThreads;

[[gnu::constructor]] void watchExits() {
  pthread_atfork(nullptr, nullptr, [] { delays = delaysOfThisThread; });
  if (gettid() != getpid()) return;
  thread_local const Guard forMainThread;
}

}  // namespace

ExitWatch::ExitWatch() : phase_(phase) {}
bool ExitWatch::isExiting() const { return phase_ % 2 != 0 || phase_ != phase; }

ExitDelay::ExitDelay() {
  ++delaysOfThisThread;
  ++delays;
}

ExitDelay::~ExitDelay() {
  --delaysOfThisThread;
  --delays;
  delays.notify_all();
}

}  // namespace smalti::internal::inline ops
