#pragma once

#include <nanobind/nanobind.h>
#include <smalti/session.h>

#include <exception>

namespace smalti::python {

namespace nb = nanobind;

/// Stops one call when a signal's handler raises, as Ctrl-C's does, or when the `terminate` of its
/// run options is set. The engine asks only now and then, so a short run never takes the GIL for
/// it.
class Interruption {
 public:
  /// `runOptions` is None, ours or ONNX Runtime's, and outlives this.
  explicit Interruption(nb::handle runOptions);

  /// Their `shouldStop` needs no GIL.
  RunOptions options() {
    return {.shouldStop = [this] { return isAsked(); }};
  }

  /// Throws what the handler raised, or else an error that names `terminate`.
  [[noreturn]] void raise() const;

 private:
  bool isAsked();

  nb::handle runOptions_;
  std::exception_ptr raised_;
};

}  // namespace smalti::python
