#pragma once

// Kernels are right for all sizes up to those that they were written for, so sizes are rounded up
// to a short ladder, 1, 4, 16, 32, 64, 128 and so on, and each rung is compiled once. A bucket is
// named by its limits: one rung for each symbol.
//
// A CPU's schedules change little with large sizes, so there the symbols do not each have a ladder.
// The largest size takes a rung, and each other takes that or an eighth of it, or a 64th, and so
// on:
//
//   batch 2, height 300, width 600   ->   4, 1024, 1024
//   batch 20, length 200             ->   32, 256

#include "ops/expr/index_algebra.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// The most buckets that are compiled ahead of use.
constexpr size_t mostBuckets = 256;

/// The distinct symbols in the shapes of a graph's inputs.
Exprs symbolsOf(const Graph& graph);

/// Limits are 1, 4 and so on up to this, and then double. Below it the best schedule seldom
/// changes, and each limit costs a round of compilation.
constexpr int64_t usualDoubling = 16;

/// Counts over a graph's symbols, none of which is to pass `most`.
struct Volumes {
  std::span<const Expr> counts;
  int64_t most = 0;

  bool allow(const SymbolValues& limits) const;
};

struct Ladder {
  int64_t doublesFrom = usualDoubling;
  /// Whether it is a CPU's. Its rungs are also four times apart from 256 on.
  bool tiesSymbols = false;
  /// Where tied limits would pass these, the symbols are not tied.
  Volumes scratch;
};

/// The bucket that serves `values`. No limit is above its symbol's upper bound.
SymbolValues bucketOf(const Exprs& symbols, const SymbolValues& values, Ladder ladder = {});

/// The limits of a bucket with room for sizes that grow from `values` for a long time.
SymbolValues roomFor(const Exprs& symbols, const SymbolValues& values);

/// Every bucket there is, or none if a symbol has no upper bound or there are over `mostBuckets`.
std::vector<SymbolValues> allBuckets(const Exprs& symbols, Ladder ladder = {});

/// The buckets in which all the symbols, which have upper bounds, are on one rung, or at their
/// ends.
std::vector<SymbolValues> diagonalBuckets(const Exprs& symbols, Ladder ladder = {});

/// A bucket far larger than `values`, which can stand in for most others. Where it must be cut down
/// to keep within `volumes`, the symbol with the most room to spare gives way first.
SymbolValues roomyBucket(const Exprs& symbols, const SymbolValues& values,
                         std::initializer_list<Volumes> volumes);

/// For people: "sizes up to batch = 4, length = 256".
std::string describeBucket(const SymbolValues& limits);

/// Whether the bucket with these limits is right for `values`.
bool covers(const SymbolValues& limits, const SymbolValues& values);

/// Of the buckets that cover `values`, the smallest; or null.
const SymbolValues* tightestOf(std::span<const SymbolValues> buckets, const SymbolValues& values);

}  // namespace smalti::internal::engine
