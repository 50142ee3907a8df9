#pragma once

#include <nanobind/nanobind.h>
#include <smalti/session.h>

#include <exception>

#include "gil.h"

namespace smalti::python {

namespace nb = nanobind;

/// Stops one call when a signal's handler raises, as Ctrl-C's does, or when the `terminate` of its
/// run options is set. The engine asks only now and then, so a short run never takes the GIL for
/// it.
class Interruption {
 public:
  /// `runOptions` is None, ours or ONNX Runtime's, and outlives this.
  explicit Interruption(nb::handle runOptions) : runOptions_(runOptions) {
    if (isInHandler)
      throw Error(ErrorKind::Unsupported, "a signal handler cannot use a session during a run");
  }

  /// Their `shouldStop` needs no GIL.
  RunOptions options() {
    return {.shouldStop = [this] { return isAsked(); }};
  }

  /// Throws what the handler raised, or else an error that names `terminate`.
  [[noreturn]] void raise() const {
    if (raised_) std::rethrow_exception(raised_);
    throw Error(ErrorKind::Stopped, "the run's options say to terminate");
  }

 private:
  bool isAsked() {
    const bool takesSignals = gettid() == getpid();
    if (!takesSignals && runOptions_.is_none()) return false;
    const WithGil gil;
    try {
      isInHandler = true;
      const bool failed = PyErr_CheckSignals() != 0;
      isInHandler = false;
      if (failed) throw nb::python_error();
      return !runOptions_.is_none() && static_cast<bool>(nb::bool_(runOptions_.attr("terminate")));
    } catch (const nb::python_error&) {
      raised_ = std::current_exception();
      return true;
    }
  }

  /// The interrupted run may hold the CPU's threads, or the session's states.
  static inline thread_local bool isInHandler = false;
  nb::handle runOptions_;
  std::exception_ptr raised_;
};

}  // namespace smalti::python
