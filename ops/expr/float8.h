#pragma once

// The codes of float8e4m3fn, for MMA units that multiply them. A model's float8 tensors are
// imported in a wider carrier (small_formats.h), and become codes only on such a target.

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

/// Whether attention multiplies queries and keys of this width as codes. One MMA takes 32, and the
/// sums of more than four MMAs would have to leave the tensor cores.
constexpr bool suitsFloat8Heads(int64_t depth) {
  return depth > 0 && depth % 32 == 0 && depth <= 128;
}

/// The UInt8 code of the nearest number to a Float32, saturating.
Expr encodeFloat8(const Expr& real);
Expr decodeFloat8(const Expr& code);

/// `real`, if `code` is encodeFloat8(real).
Expr realOfCode(const Expr& code);
/// `code`, if `real` is decodeFloat8(code).
Expr codeOfReal(const Expr& real);
/// `real`, if `rounded` is what a saturating roundTo makes of it in this format.
Expr realOfRounded(const Expr& rounded);

/// An operand of a matmul that sums in `type`, widened to it. Bytes that meet in a float sum are
/// these codes.
Expr widenedOperand(const Expr& operand, ElementType type);

}  // namespace smalti::internal::inline ops
