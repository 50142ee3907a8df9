#include "interruption.h"

#include <unistd.h>

#include "gil.h"

namespace smalti::python {
namespace {

/// The interrupted run may hold the CPU's threads, or the session's states.
thread_local bool isInHandler = false;

}  // namespace

Interruption::Interruption(nb::handle runOptions) : runOptions_(runOptions) {
  if (isInHandler)
    throw Error(ErrorKind::Unsupported, "a signal handler cannot use a session during a run");
}

bool Interruption::isAsked() {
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

void Interruption::raise() const {
  if (raised_) std::rethrow_exception(raised_);
  throw Error(ErrorKind::Stopped, "the run's options say to terminate");
}

}  // namespace smalti::python
