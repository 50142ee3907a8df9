#pragma once

// A matmul of a few rows with large weights, as in a decode step, is bound by memory and gains
// nothing from an MMA unit. Its kernel may also hold the norm before it, and a second matmul of the
// same rows. A gated feed-forward layer is then
//
//   s = sum x[k] * x[k]
//   g = sum (x[k] * rsqrt(s / n) * gain[k]) * Gate[k,j]
//   u = sum (x[k] * rsqrt(s / n) * gain[k]) * Up[k,j]
//   store y[j] = silu(g) * u

#include "codegen/kernel/kernel.h"

namespace smalti::internal::codegen {

/// Whether a matmul of these sizes should be one.
bool isGemvShaped(const Exprs& rows, const Exprs& columns, const Exprs& depth, const Expr& weights);

/// Whether, on a GPU, a stage runs as one.
bool isGemv(const Stage& stage);

}  // namespace smalti::internal::codegen
