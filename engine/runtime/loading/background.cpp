#include "engine/runtime/loading/background.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <thread>
#include <utility>

#include "ops/support/fork.h"

namespace smalti::internal::engine {
namespace {

/// Against a busy thread it gets a tenth of a core: little, but enough to end.
constexpr int niceness = 10;

class Worker {
 public:
  void post(const void* owner, std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    if (!isRunning_) std::thread([this] { serve(); }).detach();
    isRunning_ = true;
    waiting_.push_back({owner, std::move(job)});
  }

  /// A null `owner` stands for all.
  void await(const void* owner, bool cancels) {
    const auto isOwn = [&](const Job& job) { return owner == nullptr || job.owner == owner; };
    std::unique_lock lock(mutex_);
    if (cancels) waiting_.remove_if(isOwn);
    // On a busy machine, this thread does them far sooner than the background would.
    while (std::ranges::any_of(waiting_, isOwn)) start(std::ranges::find_if(waiting_, isOwn), lock);
    changed_.wait(lock, [&] { return std::ranges::none_of(started_, isOwn); });
  }

  const ops::Process process;

 private:
  struct Job {
    const void* owner;
    std::function<void()> work;
  };

  /// Does a job that waits, without the lock.
  void start(std::list<Job>::iterator job, std::unique_lock<std::mutex>& lock) {
    started_.splice(started_.end(), waiting_, job);
    lock.unlock();
    {
      const ops::ForkDelay delay;
      std::exchange(job->work, nullptr)();
    }
    lock.lock();
    started_.erase(job);
    changed_.notify_all();
  }

  void serve() {
    setpriority(PRIO_PROCESS, gettid(), niceness);  // Linux applies it to this thread alone
    std::unique_lock lock(mutex_);
    while (!waiting_.empty()) start(waiting_.begin(), lock);
    isRunning_ = false;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Job> waiting_, started_;
  bool isRunning_ = false;
};

Worker& worker() {
  // Never destroyed, since a model may outlive any static object.
  static auto* const mutex = new ops::ForkSafeMutex;
  static Worker* current = nullptr;
  const std::scoped_lock lock(*mutex);
  if (current == nullptr || !current->process.isCurrent()) current = new Worker;
  return *current;
}

/// No static object may end under a job, even one that the job itself has made. `exit` destroys the
/// calling thread's own objects before any of those, so the main thread has one that waits.
struct ExitGuard {
  ~ExitGuard() { worker().await(nullptr, true); }
};
const ExitGuard forOtherThreads;
[[maybe_unused]] const bool guardsMainThread = [] {
  if (gettid() != getpid()) return false;
  thread_local const ExitGuard guard;
  return true;
}();

}  // namespace

void postInBackground(const void* owner, std::function<void()> job) {
  worker().post(owner, std::move(job));
}

void awaitBackground(const void* owner) { worker().await(owner, false); }

void cancelBackground(const void* owner) { worker().await(owner, true); }

}  // namespace smalti::internal::engine
