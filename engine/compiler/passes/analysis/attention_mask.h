#pragma once

// What an Attention's score says about its mask, however the model spells it.

#include <optional>

#include "ops/graph/primitives.h"

namespace smalti::internal::engine {

/// For the score `product * 0.125 + where(key <= query, 0, -infinity)`, `plainScore` is
/// `product * 0.125`, `isPlain` and `isSeen` are both `key <= query`, and `slope` is 0.125.
struct AttentionMask {
  Expr plainScore;
  Expr isPlain = boolean(true);  ///< The score is `plainScore` where this is true
  Expr isSeen = boolean(true);   ///< Where this is false, a finite product scores minus infinity
  double slope = 1;              ///< The most that the score moves as the product moves by one
};

/// Nothing unless the score is the product under scales, soft caps, biases and choices.
std::optional<AttentionMask> maskOf(const Attention& attention);

/// The keys for which `condition` holds, as Index bounds that never fall as the query rises.
/// Nothing unless it only compares positions, as causal masks and sliding windows do.
std::optional<std::pair<Expr, Expr>> solveForKeys(const Attention& attention,
                                                  const Expr& condition);

}  // namespace smalti::internal::engine
