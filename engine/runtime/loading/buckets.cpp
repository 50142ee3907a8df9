#include "engine/runtime/loading/buckets.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include "ops/support/error.h"
#include "ops/support/lists.h"

namespace smalti::internal::engine {
namespace {

int64_t rungFor(int64_t size, const Ladder& ladder) {
  constexpr int64_t lastDoubled = 256;
  int64_t rung = 1;
  while (rung < size)
    rung *= rung < ladder.doublesFrom || (ladder.tiesSymbols && rung >= lastDoubled) ? 4 : 2;
  return rung;
}

/// The limit of `size`, in a bucket whose largest size has the rung `top`.
int64_t limitFor(int64_t size, int64_t top, const Ladder& ladder) {
  // Up to 4 rows a GEMM is another kernel, so those sizes keep their rungs.
  constexpr int64_t mostUntied = 4, leastTied = 16, step = 8;
  if (!ladder.tiesSymbols || size <= mostUntied) return rungFor(size, ladder);
  while (top / step >= std::max(size, leastTied)) top /= step;
  return top;
}

}  // namespace

bool Volumes::allow(const SymbolValues& limits) const {
  return std::ranges::all_of(counts,
                             [&](const Expr& it) { return boundsWithin(it, limits).high <= most; });
}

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

SymbolValues bucketOf(const Exprs& symbols, const SymbolValues& values, Ladder ladder) {
  int64_t largest = 1;
  for (const Expr& symbol : symbols) largest = std::max(largest, values.at(symbol.name()));
  const int64_t top = rungFor(largest, ladder);
  SymbolValues limits;
  for (const Expr& symbol : symbols) {
    const int64_t size = values.at(symbol.name());
    const Bounds bounds = symbol.bounds();
    if (size < bounds.low || size > bounds.high) {
      invalidInput("dimension \"{}\" is {}, and the model was compiled for {} to {}", symbol.name(),
                   size, bounds.low, bounds.high);
    }
    limits[symbol.name()] = std::min(limitFor(size, top, ladder), bounds.high);
  }
  if (!ladder.tiesSymbols || ladder.scratch.allow(limits)) return limits;
  return bucketOf(symbols, values, {ladder.doublesFrom});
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

std::vector<SymbolValues> allBuckets(const Exprs& symbols, Ladder ladder) {
  // Every limit of any ladder is a power of two, so those stand for all the sizes.
  constexpr size_t mostTried = 64 * mostBuckets;
  std::vector<SymbolValues> tried(1);
  for (const Expr& symbol : symbols) {
    const auto [low, high] = symbol.bounds();
    if (high >= Bounds::unbounded) return {};
    for (const SymbolValues& known : std::exchange(tried, {})) {
      for (auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(low)); size / 2 < high;
           size *= 2)
        tried.emplace_back(known)[symbol.name()] = std::min(size, high);
    }
    if (tried.size() > mostTried) return {};
  }
  std::set<SymbolValues> buckets;
  for (const SymbolValues& sizes : tried) buckets.insert(bucketOf(symbols, sizes, ladder));
  if (buckets.size() > mostBuckets) return {};
  return {buckets.begin(), buckets.end()};
}

std::vector<SymbolValues> diagonalBuckets(const Exprs& symbols, Ladder ladder) {
  std::vector<SymbolValues> buckets;
  bool isLast = false;
  for (int64_t size = 1; !isLast; size = rungFor(size + 1, ladder)) {
    SymbolValues sizes;
    isLast = true;
    for (const Expr& symbol : symbols) {
      const auto [low, high] = symbol.bounds();
      sizes[symbol.name()] = std::clamp(size, low, high);
      isLast &= size >= high;
    }
    buckets.push_back(bucketOf(symbols, sizes, ladder));
  }
  return buckets;
}

SymbolValues roomyBucket(const Exprs& symbols, const SymbolValues& values,
                         std::initializer_list<Volumes> volumes) {
  constexpr int64_t leastSpare = 4;
  SymbolValues spared = values;
  for (auto& [name, size] : spared) size *= leastSpare;
  SymbolValues limits = roomFor(symbols, spared);
  const SymbolValues least = bucketOf(symbols, values);
  const auto spareOf = [&](const auto& limit) {
    return 1.0 * limit.second / least.at(limit.first);
  };
  for (const Volumes& each : volumes) {
    while (limits != least && !each.allow(limits)) {
      auto& [name, limit] = *std::ranges::max_element(limits, {}, spareOf);
      limit = std::max(limit / 2, least.at(name));
    }
  }
  return limits;
}

std::string describeBucket(const SymbolValues& limits) {
  const auto spell = [](const auto& it) { return fmt::format("{} = {}", it.first, it.second); };
  return limits.empty() ? "fixed sizes" : "sizes up to " + listed(limits, ", ", spell);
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
