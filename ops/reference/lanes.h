#pragma once

// Scalar operations over arrays of lanes. A lane is a float, a double, or for every other type an
// int64_t that holds the value (the bits, for UInt64).

#include <array>
#include <cstdint>

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

using LaneOperands = std::array<const void*, 3>;

/// Computes the operation of `node` on `count` lanes. An Index sum or product takes two operands.
void applyToLanes(const Expr& node, void* result, const LaneOperands& operands, int count);

/// Whether lanes of `type` are laid out as its elements are, and so need neither function below.
bool lanesAreElements(ElementType type);
void elementsToLanes(ElementType type, void* lanes, const void* elements, int count);
/// Rounds or wraps.
void lanesToElements(ElementType type, void* elements, const void* lanes, int count);

/// The positions base + offsets[i], which rise by one within each `run` lanes.
struct LanePositions {
  int64_t base;
  const int64_t* offsets;
  int count;
  int run;
  /// The order in which to visit the lanes if the runs are short.
  const int* order;
};

/// These copy elements of `bytes` each from and to the positions.
void gather(int bytes, void* packed, const void* elements, LanePositions from);
void scatter(int bytes, void* elements, const void* packed, LanePositions to);

}  // namespace smalti::internal::inline ops
