#pragma once

// Float32 GEMMs on tensor cores, with Float32's accuracy (3xTF32). A tf32 has 11 significant bits,
// so each operand is the sum of a high piece and a low one, and a product is three:
//
//   x = 1 + 2^-12 + 2^-20      high = 1      low = 2^-12 + 2^-20
//   x * w = low(x) * high(w) + high(x) * low(w) + high(x) * high(w)
//
// That leaves out low * low, which is at most 2^-22 of the product. Three things keep it Float32:
//
// - Tensor cores truncate their running sum, so it starts afresh at each step, small products
//   first, and is added to a Float32 total.
// - Both operands are scaled by 2^23, so that no piece of a subnormal is lost.
// - What overflows for that reason, or holds an infinity or a NaN, gives a sum that is not finite.
//   Such sums are computed again by multiply-adds.

#include "codegen/templates/common/templates.h"
#include "codegen/tile/builder.h"

namespace smalti::internal::codegen {

struct Pieces {
  Expr high, low;
};

/// Their sum is exactly the scaled weight. One that cannot be split has a NaN as its high piece,
/// and is its low one.
Pieces piecesOfWeight(const Expr& weight);
/// The inverse.
Expr weightOf(const Pieces& pieces);

/// Starts the Dots that give `sums` the scaled sum over `k` of left * right.
void dotPieces(Builder& b, const Expr& sums, const Expr& left, const Pieces& right, const Expr& k);

/// `total` plus such a sum.
Expr plusScaled(const Expr& total, const Expr& sums);

/// The problem with tf32 allowed, if its stage may run as split products.
std::optional<Problem> forSplitProducts(const Problem& problem);

}  // namespace smalti::internal::codegen
