#pragma once

// Stops a run from outside. The API call that makes a run puts a StopCheck on its stack, and
// whatever may take long on that thread calls checkStop between its steps.

#include <chrono>
#include <functional>
#include <stdexcept>
#include <stop_token>
#include <utility>

namespace smalti::internal::engine {

/// It is no ops::Error, so nothing takes it for a fault of the model or tries another way.
class Stopped : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// While one lives, it is its thread's. The token and the callback outlive it.
class StopCheck {
 public:
  using Time = std::chrono::steady_clock::time_point;

  /// Throws Stopped if the run may not even start. It refuses a run from inside another's callback,
  /// which could wait for ever for the cores that the other holds.
  StopCheck(const std::stop_token& token, Time deadline, const std::function<bool()>& shouldStop);
  ~StopCheck() { current = nullptr; }
  StopCheck(const StopCheck&) = delete;

  /// Throws Stopped if the calling thread's run is to end. It costs a few nanoseconds.
  friend void checkStop();
  /// Throws in a callback of a run.
  friend void refuseInsideRun();
  friend class StopDeferral;

 private:
  void check();

  static constinit inline thread_local StopCheck* current = nullptr;

  const std::stop_token& token_;
  const Time deadline_;
  const std::function<bool()>& shouldStop_;
  Time nextPoll_ = Time::max();
};

/// While one lives, its thread's run is not stopped.
class StopDeferral {
 public:
  StopDeferral() = default;
  ~StopDeferral() { StopCheck::current = deferred_; }
  StopDeferral(const StopDeferral&) = delete;

 private:
  StopCheck* deferred_ = std::exchange(StopCheck::current, nullptr);
};

void refuseInsideRun();

inline void checkStop() {
  if (StopCheck::current != nullptr) StopCheck::current->check();
}

}  // namespace smalti::internal::engine
