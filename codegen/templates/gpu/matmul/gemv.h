#pragma once

// A product of a few rows with large weights, as in a decoder's step, is bound by memory and gains
// nothing from a matrix unit. It is written as Reductions, which lets one kernel hold the norm
// before it and several products of the same rows. A gated feed-forward layer is
//
//   s = sum x[k] * x[k]
//   g = sum (x[k] * rsqrt(s / n) * gain[k]) * Gate[k,j]
//   u = sum (x[k] * rsqrt(s / n) * gain[k]) * Up[k,j]
//   store y[j] = silu(g) * u

#include "codegen/templates/common/templates.h"

namespace smalti::codegen {

struct FewRows {
  Exprs rows;
  Exprs columns;
  Expr depth;
  std::vector<Reductions::Step> statistics;
  Expr left;
  /// One of each for every product.
  Exprs weights;
  Exprs results;
};

/// Whether a product of these sizes should take that form.
bool hasFewRows(const Exprs& rows, const Exprs& columns, const Exprs& depth, const Expr& weights);

std::optional<FewRows> asFewRows(const Kernel& kernel);

/// For a GPU, and a kernel of that form.
Candidates fewRowsCandidates(const Problem& problem);

}  // namespace smalti::codegen
