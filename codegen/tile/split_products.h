#pragma once

// Float32 products on tensor cores, with Float32's accuracy. Each operand is a sum of narrow
// pieces. A tf32 has 11 significant bits, so two pieces serve, and a product is three (3xTF32):
//
//   x = 1 + 2^-12 + 2^-20      high = 1      low = 2^-12 + 2^-20
//   x * w = low(x) * high(w) + high(x) * low(w) + high(x) * high(w)
//
// That is off by up to 2^-22, which the roundings of a long sum hide. Three bfloat16 pieces hold
// all 24 bits, so their six largest products suit short sums too. They take the tensor cores as
// long, but twice the instructions to make. Three things keep either form Float32:
//
// - Tensor cores truncate their running sum, so it starts afresh every few instructions, small
//   products first, and is added to a Float32 total.
// - Both operands are scaled up, so that no piece of a subnormal is lost.
// - What overflows for that reason, or holds an infinity or a NaN, gives a sum that is not finite.
//   Such sums are computed again by multiply-adds.

#include <span>

#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

struct SplitFormat {
  const char* name;
  ElementType type;  ///< That a piece is stored in
  int bits;          ///< That are significant in it
  int pieces;
  double scale;
  /// Which piece of the left operand meets which of the right, smallest first.
  std::span<const std::pair<int, int>> products;
  /// With fewer terms, a sum that a few dominate has over 1.5 times the error of multiply-adds.
  int64_t shortestSum;
  /// The share of itself that a GEMM's sum loses, on average, as 32 of K at a time are truncated.
  double shrinkage;

  int bytes() const { return pieces * bytesOf(type); }
  /// Each piece but the last takes two, and the rest of it one. Narrow ones are also paired.
  double instructions() const { return 3 * (pieces - 1) + (bytesOf(type) == 2 ? pieces / 2.0 : 0); }
  /// What undoes the scaling of a sum of products.
  double inverseScale() const { return 1 / (scale * scale); }
};

const SplitFormat& formatOf(Split split);

/// The cheapest that suits a sum of so many terms, if any does.
Split splitFor(const Expr& terms);

/// Largest first. Their sum is exactly `value` times the scale, if they are finite.
Exprs piecesOf(const Expr& value, Split split);

/// `sum` plus `addend`, and plus what truncation has taken from the sum on average. That is under a
/// unit in the last place, but every layer of a network without norms would lose it again.
Expr plusUnbiased(const Expr& sum, const Expr& addend, Split split);

/// Two tf32 pieces from which wholeOf() gives `value` back, whatever it is. One that cannot be
/// split has a NaN as its high piece, and is its low one.
Exprs reversiblePiecesOf(const Expr& value);
Expr wholeOf(const Exprs& pieces);

}  // namespace smalti::internal::codegen
