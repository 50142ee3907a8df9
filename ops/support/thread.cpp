#include "ops/support/thread.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <tuple>

#include "ops/support/error.h"
#include "ops/support/hook.h"
#include "ops/support/log.h"

namespace smalti::internal::inline ops {
namespace {

constinit Hook<ThreadStarter> hostsStarter;

std::unique_ptr<std::thread> startOwn(const ThreadRole& role, std::function<void()> work) {
  auto thread = std::make_unique<std::thread>(
      [name = role.name, niceness = role.niceness, work = std::move(work)] {
        pthread_setname_np(pthread_self(), name);
        // Linux applies it to this thread alone.
        if (niceness != 0) setpriority(PRIO_PROCESS, gettid(), niceness);
        work();
      });
  if (!role.processors.empty()) confine(*thread, role.processors);
  return thread;
}

}  // namespace

/// Work for a thread of the host's. It begins only once the host's starter has returned, and only
/// once, whatever the starter does.
class Thread::Handover {
 public:
  explicit Handover(std::function<void()> work) : work_(std::move(work)) {}

  static std::shared_ptr<Handover> give(const ThreadStarter& starter, std::string_view name,
                                        std::function<void()> work) {
    const auto self = std::make_shared<Handover>(std::move(work));
    try {
      starter(name, [self] { self->take(); });
    } catch (...) {
      self->enter(Stage::Ended);
      throw;
    }
    // Another thread that has taken the work still holds its copy, since it waits for this one.
    if (self->stage_ == Stage::Ended || self.use_count() == 1)
      throw std::logic_error("the host's thread starter did not give the work to another thread");
    self->enter(Stage::Given);
    return self;
  }

  void await() {
    if (!passes(Stage::Given, Stage::Ended)) stage_.wait(Stage::Running);
  }

 private:
  enum class Stage : int { Giving, Given, Running, Ended };

  void take() {
    if (std::this_thread::get_id() == giver_ && passes(Stage::Giving, Stage::Ended)) return;
    stage_.wait(Stage::Giving);
    if (!passes(Stage::Given, Stage::Running)) return;
    std::exchange(work_, nullptr)();
    enter(Stage::Ended);
  }

  bool passes(Stage from, Stage to) {
    const bool passed = stage_.compare_exchange_strong(from, to);
    stage_.notify_all();
    return passed;
  }

  void enter(Stage stage) {
    stage_ = stage;
    stage_.notify_all();
  }

  std::function<void()> work_;
  const std::thread::id giver_ = std::this_thread::get_id();
  std::atomic<Stage> stage_ = Stage::Giving;
};

void setThreadStarter(ThreadStarter starter) {
  hostsStarter.set(starter ? std::make_unique<ThreadStarter>(std::move(starter)) : nullptr);
}

Thread::Thread(const ThreadRole& role, std::function<void()> work) try {
  logDebug("starting thread {}", role.name);
  if (const auto starter = hostsStarter.get()) {
    handover_ = Handover::give(*starter, role.name, std::move(work));
  } else {
    own_ = startOwn(role, std::move(work));
  }
} catch (const std::exception& error) {
  internalError("cannot start thread {}: {}", role.name, error.what());
} catch (...) {
  internalError("cannot start thread {}", role.name);
}

Thread::~Thread() {
  if (!isInItsProcess()) std::ignore = own_.release();  // Its handle may now be another thread's
  if (own_ && own_->joinable()) own_->detach();
}

void Thread::join() {
  if (isInItsProcess()) own_ ? own_->join() : handover_->await();
}

}  // namespace smalti::internal::inline ops
