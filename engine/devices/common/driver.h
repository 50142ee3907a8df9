#pragma once

// What the GPUs' drivers have alike. Each is opened at run time, so that one binary also serves
// machines without it.

#include <dlfcn.h>

#include "engine/devices/common/device.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

/// What waiting for a stream was doing, if that fails.
constexpr std::string_view runningKernels = "a kernel failed (a step-by-step run will name it)";

/// Owns one of a driver's handles, and keeps its context alive.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// How opening a driver went. It remains to give it the driver's functions.
struct OpenedDriver {
  /// If `library` lacks the function, the problem is `complaint`, with the name in it.
  template <class Pointer>
  void find(void* library, Pointer& function, const char* name, std::string_view complaint) {
    function = reinterpret_cast<Pointer>(dlsym(library, name));
    if (function == nullptr) problem = fmt::format(fmt::runtime(complaint), name);
  }

  /// Whether the machine simply has no such GPU, as opposed to one that cannot be used.
  bool absent = false;
  /// Why there is no device to use; empty if there is.
  std::string problem;
  ops::Process starter;
};

inline void checkOrdinal(std::string_view kind, int ordinal, int64_t count) {
  if (ordinal >= count)
    ops::invalidInput("there is no device {}:{}: this machine has {}", kind, ordinal, count);
}

/// Sets, for a scope, which stream captures forbid this thread to allocate, free or wait. By
/// default any thread's does, and is ruined by the attempt.
template <class Mode, void (*exchange)(Mode&)>
class ScopedCaptureMode {
 public:
  explicit ScopedCaptureMode(Mode mode) : other_(mode) { exchange(other_); }
  ~ScopedCaptureMode() { exchange(other_); }
  ScopedCaptureMode(const ScopedCaptureMode&) = delete;

 private:
  Mode other_;
};

}  // namespace smalti::internal::engine
