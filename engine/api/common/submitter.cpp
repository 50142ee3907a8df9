#include "engine/api/common/submitter.h"

#include "engine/support/stop.h"
#include "ops/support/error.h"

namespace smalti::detail {
namespace {

/// In place of a ticket, it ends the thread.
constexpr uint64_t farewell = UINT64_MAX;

constinit thread_local const Submitter* servedByThisThread = nullptr;

/// Gives what `work` throws, as the API's error.
std::exception_ptr failureOf(const auto& work) {
  try {
    try {
      work();
    } catch (...) {
      rethrowPublicly();
    }
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

void notify(const Completion& onDone, const std::exception_ptr& failure) {
  std::optional<Error> error;
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const Error& thrown) {
    error = thrown;
  } catch (...) {
    error.emplace(ErrorKind::Internal, "a callback threw something that is no std::exception");
  }
  onDone(error ? &*error : nullptr);
}

void checkNotExiting(const ops::ExitWatch& watch) {
  if (watch.isExiting()) throw engine::Stopped("the process is exiting");
}

}  // namespace

void Submitter::Run::forget() {
  inputs.clear();
  outputs.clear();
  options = {};
  onDone = nullptr;
}

// Whoever has the runner

void Submitter::start(Run& run) {
  const ops::ExitDelay delay;
  checkNotExiting(run.exit);
  const std::function<bool()> shouldStop = [&run] {
    checkNotExiting(run.exit);
    return run.options.shouldStop && run.options.shouldStop();
  };
  const engine::StopCheck stop(run.options.stopToken, run.options.deadline, shouldStop);
  run.number = steps_.start(run);
}

void Submitter::endOldest() {
  Run& run = runOf(ended_ + 1);
  if (!run.failure) {
    run.failure = failureOf([&] {
      const ops::ExitDelay delay;
      if (isOwnThread()) checkNotExiting(run.exit);
      steps_.end(run.number);
    });
  }
  if (run.onDone) run.failure = failureOf([&] { notify(run.onDone, run.failure); });
  run.forget();
  ++ended_;
}

// The thread

/// `done` is what it has been handed so far.
void Submitter::serve(uint64_t done) {
  servedByThisThread = this;
  while (!estate_ || isThreadBusy()) {
    handed_.wait(done);
    const uint64_t handed = handed_;
    if (handed == farewell) break;
    if (started_ < handed && (overlaps_ || started_ == ended_)) {
      Run& run = runOf(++started_);
      run.failure = failureOf([&] { start(run); });
    } else {
      done = ended_ + 1;
      endOldest();
      ended_.notify_all();
    }
  }
  servedByThisThread = nullptr;
  if (!estate_) return;
  thread_.reset();
  const ops::ExitDelay delay;
  std::exchange(estate_, nullptr);  // This too is then gone
}

bool Submitter::isOwnThread() const { return servedByThisThread == this; }

// The caller

void Submitter::checkCaller() const {
  if (!isThreadBusy()) return;
  if (isOwnThread()) ops::unsupported("a session cannot be used from one of its own callbacks");
  if (isCutOff())
    ops::unsupported("this process was forked while the session had runs under way; make another");
}

void Submitter::awaitEnd(uint64_t ticket) {
  checkCaller();
  engine::refuseInsideRun();  // It may hold the cores that the thread is waiting for
  for (uint64_t seen = ended_; seen < ticket; seen = ended_) ended_.wait(seen);
}

void Submitter::completeUpTo(uint64_t ticket) {
  if (const uint64_t threads = std::min<uint64_t>(ticket, handed_); ended_ < threads)
    awaitEnd(threads);
  while (ended_ < ticket) endOldest();
  while (retired_ < ticket) {
    if (auto failure = std::exchange(runOf(++retired_).failure, nullptr))
      unreported_.emplace(retired_, std::move(failure));
  }
}

Submitter::Request& Submitter::next() {
  checkCaller();
  if (given_ - retired_ == runs_.size()) completeUpTo(retired_ + 1);
  return runOf(given_ + 1);
}

uint64_t Submitter::submit() try {
  const uint64_t ticket = given_ + 1;
  Run& run = runOf(ticket);
  run.exit = {};
  if (overlaps_ && !run.onDone && !isThreadBusy()) {
    start(run);
    return given_ = started_ = ticket;
  }
  if (!thread_ || !thread_->isInItsProcess())
    thread_.emplace(ops::ThreadRole{"smalti-submit"}, [this, done = +handed_] { serve(done); });
  given_ = ticket;
  handed_ = ticket;  // From here on, a callback may destroy this
  handed_.notify_all();
  return ticket;
} catch (...) {
  runOf(given_ + 1).forget();
  throw;
}

void Submitter::wait(uint64_t ticket) {
  checkCaller();
  if (ticket == 0 || ticket > given_) ops::invalidInput("the session never gave ticket {}", ticket);
  completeUpTo(ticket);
  if (const auto failure = unreported_.extract(ticket)) std::rethrow_exception(failure.mapped());
}

void Submitter::drain() {
  checkCaller();
  completeUpTo(given_);
}

void Submitter::reportFirst() {
  if (!unreported_.empty()) wait(unreported_.begin()->first);
}

void Submitter::rest() {
  drain();
  stopThread();
  for (Run& run : runs_) run.forget();
}

void Submitter::stopThread() {
  if (!thread_) return;
  for (uint64_t seen = ended_; seen < handed_; seen = ended_) ended_.wait(seen);
  handed_ = farewell;
  handed_.notify_all();
  thread_->join();
  thread_.reset();
  handed_ = 0;
}

}  // namespace smalti::detail
