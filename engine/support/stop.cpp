#include "engine/support/stop.h"

#include <ctime>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using Time = StopCheck::Time;

/// Taking Python's lock can cost 5 ms, and nobody notices a Ctrl-C that is 50 ms late.
constexpr auto pollInterval = std::chrono::milliseconds(50);

/// The steady clock at the kernel's last tick: a few milliseconds behind, and much cheaper to read.
Time coarseNow() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Time(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
}

void checkToken(const std::stop_token& token) {
  if (token.stop_requested()) throw Stopped("the run was cancelled");
}

void checkDeadline(Time deadline, Time now) {
  if (now >= deadline) throw Stopped("the run passed its deadline");
}

}  // namespace

void refuseInsideRun() {
  if (StopCheck::current != nullptr)
    ops::unsupported("a run cannot start or be waited for inside a callback of another run");
}

StopCheck::StopCheck(const std::stop_token& token, Time deadline,
                     const std::function<bool()>& shouldStop)
    : token_(token), deadline_(deadline), shouldStop_(shouldStop) {
  refuseInsideRun();
  checkToken(token);
  if (deadline != Time::max()) checkDeadline(deadline, std::chrono::steady_clock::now());
  if (shouldStop) nextPoll_ = coarseNow() + pollInterval;
  current = token.stop_possible() || deadline != Time::max() || shouldStop ? this : nullptr;
}

void StopCheck::check() {
  checkToken(token_);
  const Time now = coarseNow();
  checkDeadline(deadline_, now);
  if (now < nextPoll_) return;
  if (shouldStop_()) throw Stopped("the run was interrupted");
  nextPoll_ = coarseNow() + pollInterval;
}

}  // namespace smalti::internal::engine
