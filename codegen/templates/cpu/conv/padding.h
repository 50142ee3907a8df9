#pragma once

// Skipping the taps that read only padding, as most of a large filter's do on a small image.

#include "codegen/templates/cpu/common/parts.h"

namespace smalti::internal::codegen::cpu {

/// Skipping pays if no more than this share of the taps are left. It costs a pass over the weights,
/// and loops of varying lengths.
constexpr double mostTapsLeft = 0.7;

/// Roughly what share of the taps along these windows meet the input.
double tapsInside(std::span<const Window> windows, const SymbolValues& sizes);

/// For each window, how far into the padding a task must still multiply. That is zero if its
/// `count` packed weights from `first` on are finite. Otherwise it is all the way, since zero times
/// an infinity is NaN.
Exprs marginsFor(Builder& b, const Problem& problem, int weights, const Expr& first,
                 const Expr& count);

/// The taps at which the output `low` reads no more than `margin` before the input, and the output
/// `high` no more than that past it.
Share tapsWithin(const Window& window, const Expr& margin, const Expr& low, const Expr& high);

}  // namespace smalti::internal::codegen::cpu
