#pragma once

// Python before 3.14 ends a daemon thread that asks for the GIL while the interpreter exits, by
// unwinding its stack, and through a destructor that aborts the process. These guards leave such a
// thread asleep instead, as later versions do.

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace smalti::python {

template <class Take>
auto takeGilOrSleep(Take take) {
  try {
    return take();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    takeGilOrSleep([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = takeGilOrSleep(PyGILState_Ensure);
};

}  // namespace smalti::python
