#include "engine/tools/search_cut.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace smalti::internal::engine {
namespace {

/// Another cut is not worth compiling for less than this share of the nodes' time.
constexpr double leastGain = 0.02;

struct Group {
  size_t first, last;
  double error;

  size_t size() const { return last - first; }
};

struct Cut {
  size_t count;
  double error;
};

/// Where the error should reach `budget`, if `squares`, by count, has the sums of the nodes'
/// squared errors.
size_t interpolate(const Cut& passes, const Cut& fails, double budget,
                   const std::vector<double>& squares) {
  const double low = squares[passes.count], high = squares[fails.count];
  if (std::isinf(fails.error) || std::isinf(high) || high == low)
    return (passes.count + fails.count) / 2;
  const double spent = passes.error * passes.error;
  const double share = (budget * budget - spent) / (fails.error * fails.error - spent);
  return std::ranges::upper_bound(squares, std::lerp(low, high, share)) - squares.begin() - 1;
}

}  // namespace

std::vector<double> findSensitivities(
    size_t count, const std::function<double(size_t first, size_t last)>& errorOf) {
  std::vector<double> sensitivities(count);
  std::vector<Group> divisible;
  size_t runs = 0;
  const auto divide = [&](const Group& whole, size_t most) {
    const size_t parts = std::min({most, whole.size(), mostSensitivityRuns - runs});
    for (size_t k = 0; k < parts; ++k, ++runs) {
      Group part{whole.first + whole.size() * k / parts,
                 whole.first + whole.size() * (k + 1) / parts};
      part.error = errorOf(part.first, part.last);
      std::ranges::fill(std::span(sensitivities).subspan(part.first, part.size()),
                        part.error / std::sqrt(part.size()));
      if (part.size() > 1) divisible.push_back(part);
    }
  };
  divide({0, count}, count <= mostSensitivityRuns ? count : mostSensitivityRuns / 3);
  while (!divisible.empty() && runs + 2 <= mostSensitivityRuns) {
    const auto worst = std::ranges::max_element(divisible, {}, &Group::error);
    const Group whole = *worst;
    divisible.erase(worst);
    divide(whole, 4);
  }
  return sensitivities;
}

void rankNodes(std::vector<Roundable>& nodes, double budget) {
  std::ranges::stable_sort(nodes, {}, [&](const Roundable& node) {
    const double square = node.sensitivity * node.sensitivity;
    return std::pair(node.sensitivity > budget, node.seconds > 0
                                                    ? square / node.seconds
                                                    : std::numeric_limits<double>::infinity());
  });
}

size_t searchCut(std::span<const Roundable> ranked, double budget, double errorOfNone,
                 double errorOfAll, const std::function<double(size_t count)>& errorOf) {
  std::vector<double> squares{0}, seconds{0};
  for (const Roundable& node : ranked) {
    squares.push_back(squares.back() + node.sensitivity * node.sensitivity);
    seconds.push_back(seconds.back() + node.seconds);
  }
  Cut passes{0, errorOfNone}, fails{ranked.size(), errorOfAll};
  for (int cuts = 1; cuts <= mostCuts && passes.count + 1 < fails.count; ++cuts) {
    const double atStake = seconds[fails.count - 1] - seconds[passes.count];
    if (passes.count > 0 && atStake < leastGain * seconds.back()) break;
    // After two guesses, each must shorten the stretch by a quarter, however poor the sums are.
    const size_t least = std::max<size_t>(cuts > 2 ? (fails.count - passes.count) / 4 : 0, 1);
    size_t count = std::clamp(interpolate(passes, fails, budget, squares), passes.count + least,
                              fails.count - least);
    if (cuts == mostCuts && passes.count == 0) count = 1;
    const double error = errorOf(count);
    (error <= budget ? passes : fails) = {count, error};
  }
  return passes.count;
}

}  // namespace smalti::internal::engine
