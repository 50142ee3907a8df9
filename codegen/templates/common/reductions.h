#pragma once

#include "codegen/templates/common/access.h"

namespace smalti::internal::codegen {

/// Computes and stores a kernel of Reductions, with each of `lanes` working through its own `row`.
/// `inner` is the order in which to run along it. The sum of a long row is taken in blocks, and a
/// row that is too long to unroll is loaded `ahead` elements at a time.
void reduceInEachLane(Builder& b, const Stage& stage, const Exprs& inner, Point row,
                      const Exprs& lanes, bool isLong = false, int64_t ahead = 1);

}  // namespace smalti::internal::codegen
