#include "engine/compiler/passes/analysis/regime.h"

#include <algorithm>
#include <bit>

#include "ops/expr/expr_queries.h"

namespace smalti::internal::engine {

int64_t Regime::likelyMostOf(const Expr& size) const {
  SymbolValues limits = limits_;
  for (const Expr& symbol : collect(size, Op::Symbol))
    limits.try_emplace(symbol.name(), static_cast<int64_t>(typicalSize(symbol)));
  return boundsWithin(size, limits).high;
}

void Regime::remember(const Expr& size, Bounds most) {
  if (size.bounds().low < most.low || size.bounds().high > most.high)
    answers_.push_back({size, most});
}

bool Regime::reaches(const Expr& size, int64_t threshold) {
  const bool does = likelyMostOf(size) >= threshold;
  remember(size, does ? Bounds{threshold, INT64_MAX} : Bounds{INT64_MIN, threshold - 1});
  return does;
}

int64_t Regime::magnitudeOf(const Expr& size) {
  if (const auto constant = size.integer()) return *constant;
  const auto power =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(likelyMostOf(size), 1)));
  remember(size, {power == 1 ? INT64_MIN : power / 2 + 1, power});
  return power;
}

int64_t Regime::boundOf(const Expr& size) {
  const int64_t most = boundsWithin(size, limits_).high;
  Bounds rung{INT64_MIN, 32};
  while (rung.high < most) rung = {rung.high + 1, rung.high * 8};
  remember(size, rung);
  return std::min(rung.high, size.bounds().high);
}

bool Regime::includes(const SymbolValues& limits) const {
  return std::ranges::all_of(answers_, [&](const Answer& answer) {
    const int64_t most = boundsWithin(answer.size, limits).high;
    return answer.most.low <= most && most <= answer.most.high;
  });
}

}  // namespace smalti::internal::engine
