#pragma once

// Kernels are right for all sizes up to those that they were written for, so sizes are rounded up
// to a short ladder, 1, 4, 16, 32, 64, 128 and so on, and each rung is compiled once. A bucket is
// named by its limits: one rung for each symbol.

#include <vector>

#include "ops/expr/index_algebra.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// The most buckets that are compiled ahead of use.
constexpr size_t mostBuckets = 256;

/// The distinct symbols in the shapes of a graph's inputs.
Exprs symbolsOf(const Graph& graph);

/// The bucket that serves `values`. No limit is above its symbol's upper bound.
SymbolValues bucketOf(const Exprs& symbols, const SymbolValues& values);

/// The limits of a bucket with room for sizes that grow from `values` for a long time.
SymbolValues roomFor(const Exprs& symbols, const SymbolValues& values);

/// Every bucket there is, or none if a symbol has no upper bound or there are over `mostBuckets`.
std::vector<SymbolValues> allBuckets(const Exprs& symbols);

}  // namespace smalti::internal::engine
