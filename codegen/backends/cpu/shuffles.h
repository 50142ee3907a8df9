#pragma once

// Rearranging the lanes of vectors in registers.

#include "codegen/llvm/function.h"

namespace smalti::internal::codegen::cpu {

/// `count` lanes of `vector` from `first` on, with zeros past its end.
ir::Value lanesOf(ir::Function& f, ir::Value vector, int first, int count);

/// From a0 a1 a2 a3, b0 b1 b2 b3 and c0 c1 c2 c3, gives a0 b0 c0 a1, b1 c1 a2 b2 and c2 a3 b3 c3.
ir::Values interleaved(ir::Function& f, const ir::Values& vectors);

/// Transposes each square that n vectors make with n neighbouring lanes of `bytes` each. Both n and
/// the number of lanes are powers of two.
ir::Values transposed(ir::Function& f, ir::Values vectors, int bytes);

}  // namespace smalti::internal::codegen::cpu
