#include "engine/runtime/loading/buckets.h"

#include <algorithm>
#include <cmath>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

int64_t rungFor(int64_t size, const Bounds& bounds, int64_t doublesFrom) {
  int64_t rung = 1;
  while (rung < size) rung *= rung < doublesFrom ? 4 : 2;
  return std::min(rung, bounds.high);
}

}  // namespace

Exprs symbolsOf(const Graph& graph) {
  Exprs symbols;
  for (const Port& input : graph.inputs) {
    for (const Expr& size : graph[input.value].shape) {
      if (size.op() == Op::Symbol && std::ranges::count(symbols, size) == 0)
        symbols.push_back(size);
    }
  }
  return symbols;
}

SymbolValues bucketOf(const Exprs& symbols, const SymbolValues& values, int64_t doublesFrom) {
  SymbolValues limits;
  for (const Expr& symbol : symbols) {
    const int64_t size = values.at(symbol.name());
    const Bounds bounds = symbol.bounds();
    if (size < bounds.low || size > bounds.high) {
      invalidInput("dimension \"{}\" is {}, and the model was compiled for {} to {}", symbol.name(),
                   size, bounds.low, bounds.high);
    }
    limits[symbol.name()] = rungFor(size, bounds, doublesFrom);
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

std::vector<SymbolValues> allBuckets(const Exprs& symbols, int64_t doublesFrom) {
  std::vector<SymbolValues> buckets(1);
  for (const Expr& symbol : symbols) {
    const Bounds bounds = symbol.bounds();
    if (bounds.high >= Bounds::unbounded) return {};
    std::vector<SymbolValues> extended;
    for (int64_t size = bounds.low; size <= bounds.high;
         size = rungFor(size, bounds, doublesFrom) + 1) {
      for (const SymbolValues& bucket : buckets) {
        extended.emplace_back(bucket)[symbol.name()] = rungFor(size, bounds, doublesFrom);
      }
    }
    if (extended.size() > mostBuckets) return {};
    buckets = std::move(extended);
  }
  return buckets;
}

std::vector<SymbolValues> diagonalBuckets(const Exprs& symbols, int64_t doublesFrom) {
  std::vector<SymbolValues> buckets;
  bool isLast = false;
  for (int64_t size = 1; !isLast; size = rungFor(size + 1, {}, doublesFrom)) {
    SymbolValues limits;
    isLast = true;
    for (const Expr& symbol : symbols) {
      const Bounds bounds = symbol.bounds();
      limits[symbol.name()] = rungFor(std::max(size, bounds.low), bounds, doublesFrom);
      isLast &= size >= bounds.high;
    }
    if (buckets.empty() || buckets.back() != limits) buckets.push_back(std::move(limits));
  }
  return buckets;
}

SymbolValues roomyBucket(const Exprs& symbols, const SymbolValues& values, const Exprs& volumes) {
  constexpr int64_t leastSpare = 4, largestVolume = int64_t{1} << 52;
  SymbolValues spared = values;
  for (auto& [name, size] : spared) size *= leastSpare;
  SymbolValues limits = roomFor(symbols, spared);
  const SymbolValues least = bucketOf(symbols, values);
  const auto isTooLarge = [&](const Expr& it) {
    return boundsWithin(it, limits).high > largestVolume;
  };
  while (limits != least && std::ranges::any_of(volumes, isTooLarge)) {
    for (auto& [name, limit] : limits) limit = std::max(limit / 2, least.at(name));
  }
  return limits;
}

bool covers(const SymbolValues& limits, const SymbolValues& values) {
  return std::ranges::all_of(limits,
                             [&](const auto& it) { return values.at(it.first) <= it.second; });
}

const SymbolValues* tightestOf(std::span<const SymbolValues> buckets, const SymbolValues& values) {
  const SymbolValues* tightest = nullptr;
  double least = INFINITY;
  for (const SymbolValues& limits : buckets) {
    double bits = 0;
    for (const auto& [name, limit] : limits) bits += std::log2(limit);
    if (bits >= least || !covers(limits, values)) continue;
    least = bits;
    tightest = &limits;
  }
  return tightest;
}

}  // namespace smalti::internal::engine
