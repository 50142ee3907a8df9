#pragma once

// Quantised weights that lie several to a 32-bit word, and are unpacked in registers. Under the
// right exponent a code is a float where it lies, and a subtraction takes that power of two away
// again, so no instruction converts an integer.

#include <optional>

#include "ops/expr/expr.h"

namespace smalti::internal::codegen {

using ops::ElementType;
using ops::Expr;

/// (code - zero) * scale, for the code of `bits` bits that starts at bit `shift` of `word`.
struct PackedWeight {
  Expr word, shift;  ///< UInt32s
  int bits;
  Expr zero, scale;  ///< Float32s
  /// Whether `zero` is an integer that no code is more than 256 from. A 16-bit float then holds
  /// their difference exactly.
  bool wholeZero;

  Expr value() const;
};

/// The parts of a value() with a whole zero point, and a scale that floatIn() gave for `type`. The
/// same arithmetic in that type rounds once, so it gives the bits that rounding the value does.
std::optional<PackedWeight> asNarrowWeight(const Expr& value, ElementType type);

/// A float of `type` as the low bits of a UInt32.
Expr bitsOfFloat(const Expr& value, ElementType type);
/// As a Float32, the float of `type` that is `element` of those in a word, the lowest first.
Expr floatIn(const Expr& word, const Expr& element, ElementType type);

}  // namespace smalti::internal::codegen
