#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// This thread's elements of a Dot's left operand that is not a pipeline, by m and then by k. They
/// are rounded to the operands' type, in vectors of `run`.
ir::Values packLeftOperand(Thread& thread, const Dot& dot, int run);

}  // namespace smalti::internal::codegen
