#include "engine/runtime/loading/background.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <utility>

#include "ops/support/exit.h"
#include "ops/support/thread.h"
#include "ops/support/thread_limit.h"

namespace smalti::internal::engine {
namespace {

/// Against a busy thread it gets a tenth of a core: little, but enough to end.
constexpr int niceness = 10;

class Worker {
 public:
  void post(const void* owner, std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back({owner, std::move(job)});  // If no thread starts now, a later one does it
    if (isRunning_) return;
    const Thread detached({.name = "smalti-compile", .niceness = niceness}, [this] { serve(); });
    isRunning_ = true;
  }

  void await(const void* owner, bool cancels) {
    const auto isOwn = [&](const Job& job) { return job.owner == owner; };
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
    int threads = ThreadLimit::current();
    ExitWatch exit;
  };

  /// Does a job that waits, without the lock.
  void start(std::list<Job>::iterator job, std::unique_lock<std::mutex>& lock) {
    started_.splice(started_.end(), waiting_, job);
    lock.unlock();
    {
      const ForkDelay forkDelay;
      const ExitDelay exitDelay;
      const ThreadLimit limit(job->threads);
      const std::function<void()> work = std::exchange(job->work, nullptr);
      if (!job->exit.isExiting()) work();
    }
    lock.lock();
    started_.erase(job);
    changed_.notify_all();
  }

  void serve() {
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

}  // namespace

void postInBackground(const void* owner, std::function<void()> job) {
  worker().post(owner, std::move(job));
}

void awaitBackground(const void* owner) { worker().await(owner, false); }

void cancelBackground(const void* owner) { worker().await(owner, true); }

}  // namespace smalti::internal::engine
