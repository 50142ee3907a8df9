#pragma once

// Exp, Exp2, Log, Sin, Cos, Tanh, Erf and Power as polynomials and bit tricks, since a GPU has no
// math library and a CPU's is not vectorised. There are no branches and no tables in memory.
// Float32 results are within a few units in the last place over the whole range, and NaNs and
// infinities are as in C. Float64 results have a relative error below 1e-14, or 1e-12 for Power.

#include <functional>

#include "ops/expr/expr.h"

namespace smalti::internal::codegen::ir {

/// The exponential in 1 / (e^x + 1), if `node` is that.
ops::Expr exponentialOfLogistic(const ops::Expr& node);

/// Whether `op` is one of those functions.
bool isMathFunction(ops::Op op);

/// Whether a node is one of those whose expansion computes in Float64, whatever its type.
bool expandsThroughFloat64(const ops::Expr& node);

/// `root` with those functions as plain arithmetic, except those that the target will `keep`.
ops::Expr expandMath(const ops::Expr& root, const std::function<bool(const ops::Expr&)>& keep = {});

/// e^difference, for a score less the largest score, in two thirds of the operations; but times a
/// fixed power of two that leaves no result subnormal. Its error grows with the difference as that
/// subtraction's own does.
ops::Expr softmaxWeight(const ops::Expr& difference);

}  // namespace smalti::internal::codegen::ir
