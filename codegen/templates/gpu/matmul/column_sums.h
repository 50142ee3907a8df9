#pragma once

// A GroupNorm, an InstanceNorm or a global pooling starts by summing each channel over the pixels
// of an image, which are the rows of the GEMM before it. That GEMM's epilogue can sum its own tile,
// so that the image need not be read again.

#include "codegen/templates/gpu/matmul/gemm.h"

namespace smalti::internal::codegen {

/// A tile of fewer rows would leave an image more partial sums than the graph has room for.
constexpr int64_t fewestSummedRows = 128;

/// Stores the Gemm's `columnSums` of `elements`, a tile over (i, j) of the rows from `firstRow`.
/// `result` places those elements, and `column` their columns.
void storeColumnSums(Builder& b, const Gemm& gemm, const Expr& elements, const Expr& firstRow,
                     const Point& result, const Point& column);

}  // namespace smalti::internal::codegen
