#pragma once

// A matmul of a few rows with large weights, as in a decode step, is bound by memory and gains
// nothing from an MMA unit. It is written as Reductions, which lets one kernel hold the norm
// before it and several matmuls of the same rows. A gated feed-forward layer is
//
//   s = sum x[k] * x[k]
//   g = sum (x[k] * rsqrt(s / n) * gain[k]) * Gate[k,j]
//   u = sum (x[k] * rsqrt(s / n) * gain[k]) * Up[k,j]
//   store y[j] = silu(g) * u

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

struct Gemv {
  Exprs rows;
  Exprs columns;
  Expr depth;
  std::vector<Reductions::Step> statistics;
  Expr left;
  /// One of each for every matmul.
  Exprs weights;
  Exprs results;
};

/// Whether a matmul of these sizes should take that form.
bool isGemvShaped(const Exprs& rows, const Exprs& columns, const Exprs& depth, const Expr& weights);

std::optional<Gemv> asGemv(const Kernel& kernel);

/// For a GPU, and a kernel of that form.
Candidates gemvCandidates(const Problem& problem);

}  // namespace smalti::internal::codegen
