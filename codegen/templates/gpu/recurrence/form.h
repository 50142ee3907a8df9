#pragma once

// The phased Routines that the recurrence template takes.

#include <algorithm>
#include <map>

#include "codegen/templates/common/access.h"
#include "ops/graph/routine.h"

namespace smalti::internal::codegen {

/// The Folds of a phase, over one axis `k`.
struct Matmuls {
  Expr k;
  int vector = 0;  ///< The local that they multiply
  Exprs weights;
};

struct Recurrence {
  int64_t points = 0;  ///< Of every phase, and the terms of every Fold
  int folds = 0;
  std::map<int, Matmuls> matmuls;  ///< By the id of their phase's axis

  bool isVector(int array) const {
    return std::ranges::any_of(matmuls, [&](const auto& it) { return it.second.vector == array; });
  }
};

/// The weight at `point` of the Fold that `fold` counts, or zero outside them.
Expr weightOfFold(const Matmuls& matmuls, const Point& point, const Expr& fold);

std::optional<Recurrence> asRecurrence(const Stage& stage, const Routine& routine);

}  // namespace smalti::internal::codegen
