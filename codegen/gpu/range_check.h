#pragma once

#include "codegen/gpu/thread.h"

namespace smalti::codegen {

/// Reports a Fault::Overflow if a finite Float32 would round to an infinite Float16. It costs one
/// instruction a value, for a running maximum. An infinity is not an overflow, and hides any.
class RangeCheck {
 public:
  explicit RangeCheck(Thread& thread) : thread_(thread) {}

  /// They count only if `mask` is true, or is not given.
  void add(const ir::Values& values, ir::Value mask = {});
  void report();

 private:
  Thread& thread_;
  ir::Value largest_;
};

}  // namespace smalti::codegen
