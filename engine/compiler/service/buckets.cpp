#include "engine/compiler/service/buckets.h"

#include <algorithm>
#include <bit>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

int64_t rungFor(int64_t size, const Bounds& bounds) {
  // Below 16 the best schedule seldom changes, and each rung costs a round of compilation.
  const int64_t rung = size <= 1    ? 1
                       : size <= 4  ? 4
                       : size <= 16 ? 16
                                    : static_cast<int64_t>(std::bit_ceil<uint64_t>(size));
  return std::min(rung, bounds.high);
}

}  // namespace

Exprs symbolsOf(const Graph& graph) {
  Exprs symbols;
  for (const Port& input : graph.inputs) {
    for (const Expr& size : graph[input.value].shape) {
      const bool seen = std::find(symbols.begin(), symbols.end(), size) != symbols.end();
      if (size.op() == Op::Symbol && !seen) symbols.push_back(size);
    }
  }
  return symbols;
}

SymbolValues bucketOf(const Exprs& symbols, const SymbolValues& values) {
  SymbolValues limits;
  for (const Expr& symbol : symbols) {
    const int64_t size = values.at(symbol.name());
    const Bounds bounds = symbol.bounds();
    if (size < bounds.low || size > bounds.high) {
      invalidInput("dimension \"{}\" is {}, and the model was compiled for {} to {}", symbol.name(),
                   size, bounds.low, bounds.high);
    }
    limits[symbol.name()] = rungFor(size, bounds);
  }
  return limits;
}

SymbolValues roomFor(const Exprs& symbols, const SymbolValues& values) {
  SymbolValues limits;
  for (const Expr& symbol : symbols) {
    int64_t room = 4096;
    while (room < values.at(symbol.name())) room *= 4;
    limits[symbol.name()] = std::min(room, symbol.bounds().high);
  }
  return limits;
}

std::vector<SymbolValues> allBuckets(const Exprs& symbols) {
  std::vector<SymbolValues> buckets(1);
  for (const Expr& symbol : symbols) {
    const Bounds bounds = symbol.bounds();
    if (bounds.high >= Bounds::unbounded) return {};
    std::vector<SymbolValues> extended;
    for (int64_t size = bounds.low; size <= bounds.high; size = rungFor(size, bounds) + 1) {
      for (const SymbolValues& bucket : buckets) {
        extended.emplace_back(bucket)[symbol.name()] = rungFor(size, bounds);
      }
    }
    if (extended.size() > mostBuckets) return {};
    buckets = std::move(extended);
  }
  return buckets;
}

}  // namespace smalti::internal::engine
