#pragma once

// The arithmetic that the attention templates share. Each goes through the keys once, and keeps for
// a query the largest score so far, the `total` of the weights exp(score - largest), and `mixed`,
// the sum of weight * value. The last two shrink whenever the first grows.
//
// That sum can be as many times larger than the model's result as there are keys. So that it cannot
// overflow, `mixed` is kept multiplied by unitOf(total), a power of two, which changes no rounding:
// for a total of 100 it is 1/128.

#include <vector>

#include "codegen/templates/common/access.h"

namespace smalti::internal::codegen::softmax {

/// An Attention's KeyRanges for `count` queries from `firstQuery`, in the head that `head` picks:
/// the keys that any of them sees, and those that are plain for all.
KeyRanges rangesOfTile(const Attention& anchor, const Point& head, const Expr& firstQuery,
                       int64_t count);

struct Sums {
  Expr largest, total, mixed;
};

/// A stage may divide the keys into shares, which a later kernel merges. It then has one more axis
/// than its anchor, the last, and its outputs use these Variables in place of its result.
Sums sumsOfShare(ElementType type);
/// That axis, or none.
Exprs shareAxesOf(const Stage& stage);

/// The sums over all the keys, from those over some each. An empty part's largest is minus
/// infinity.
Sums merge(const Attention& attention, const std::vector<Sums>& parts);

/// 2^x, also where that is subnormal: a GPU's instruction gives zero there.
Expr exp2WithSubnormals(const Expr& x);

/// exp(score - largest), and zero if both are minus infinity.
Expr weightOf(const Expr& score, const Expr& largest);

/// The power of two that takes `total` into [1/2, 1); zero if that is zero or NaN.
Expr unitOf(const Expr& total);

/// What multiplies `mixed` when its weights shrink by `shrink` and its total goes from `before` to
/// `after`.
Expr rescaleOf(const Expr& shrink, const Expr& before, const Expr& after);

/// A factor as it multiplies values. Where rows may be zeroed, a NaN counts as zero here: the row's
/// total has it anyway, and a zeroed row must be NaN only where its values make it so.
Expr ofValues(const Attention& attention, const Expr& factor);

/// What turns `mixed` into the result, once `total` is over all the keys.
Expr finalFactorOf(const Attention& attention, const Expr& total);

}  // namespace smalti::internal::codegen::softmax
