#include "engine/tools/error_tally.h"

#include <algorithm>
#include <cmath>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

/// Samples may be more alike than later inputs are.
constexpr double leastMargin = 1.05;
/// Three times the squared error, which chance seldom gives.
constexpr double leastJump = 1.73;

/// Sums of products over the elements of an output.
struct Moments {
  double expected = 0, actual = 0, mixed = 0, difference = 0;

  Moments(const Tensor& got, const Tensor& wanted) {
    if (got.shape() != wanted.shape()) {
      difference = INFINITY;
      expected = actual = 1;
    } else if (got.type() == ElementType::Float32 && wanted.type() == ElementType::Float32) {
      const auto x = got.as<float>(), y = wanted.as<float>();
      for (size_t i = 0; i < x.size(); ++i) add(x[i], y[i]);
    } else {
      for (int64_t i = 0, count = got.elements(); i < count; ++i)
        add(got.realAt(i), wanted.realAt(i));
    }
  }

  void add(double x, double y) {
    if (!std::isfinite(x) || !std::isfinite(y)) {
      if (x != y && !(std::isnan(x) && std::isnan(y))) difference = actual = INFINITY;
      return;
    }
    expected += y * y;
    actual += x * x;
    mixed += x * y;
    difference += (x - y) * (x - y);
  }

  double cosine() const {
    const double value = difference == 0 ? 1 : mixed / std::sqrt(expected * actual);
    return std::isnan(value) ? 0 : value;
  }
};

/// The 97.5th percentile of Student's t, by Fisher's expansion: 3.18 for three degrees of freedom,
/// and 2.13 for fifteen.
double studentsT(double freedom) {
  return 1.96 + (2.372 + (2.823 + (2.556 + 1.590 / freedom) / freedom) / freedom) / freedom;
}

}  // namespace

void ErrorTally::add(const Tensor& actual, const Tensor& expected) {
  const Moments moments(actual, expected);
  samples_.push_back({moments.difference, moments.expected});
  total_.difference += moments.difference;
  total_.expected += moments.expected;
  lowestCosine_ = std::min(lowestCosine_, moments.cosine());
}

double ErrorTally::relativeError() const {
  return total_.difference == 0 ? 0 : std::sqrt(total_.difference / total_.expected);
}

double ErrorTally::medianError() const {
  std::vector<double> errors;
  for (const auto& [difference, expected] : samples_)
    errors.push_back(difference == 0 ? 0 : std::sqrt(difference / expected));
  std::ranges::sort(errors);
  return errors.at((errors.size() - 1) / 2);
}

double ErrorTally::shareOf(size_t sample) const {
  const double difference = samples_.at(sample).difference;
  return difference == 0 ? 0 : difference / total_.expected;
}

double ErrorTally::bound() const {
  SMALTI_CHECK(samples_.size() >= 4);
  const double error = relativeError(), count = static_cast<double>(samples_.size());
  if (error == 0 || std::isinf(error)) return error;
  // A sample deviates by a share of the mean size and not of its own, which may be near zero.
  double deviations = 0;
  for (const auto& [difference, expected] : samples_)
    deviations += std::pow((difference - error * error * expected) / (total_.expected / count), 2);
  const double spread = std::sqrt(deviations / (count - 1) * (1 + 1 / count));
  return std::max(std::sqrt(error * error + studentsT(count - 1) * spread), leastMargin * error);
}

double largestJump(const std::vector<MixErrors>& mixes) {
  double largest = 0;
  for (const MixErrors& mix : mixes) {
    const auto didBetter = [&](const MixErrors& other) {
      return other.typical > mix.typical && leastJump * other.bound < mix.bound;
    };
    if (std::ranges::any_of(mixes, didBetter)) largest = std::max(largest, mix.bound);
  }
  return largest;
}

double boundAmong(const MixErrors& mix, const std::vector<MixErrors>& mixes) {
  double bound = std::max(mix.bound, largestJump(mixes));
  for (const MixErrors& other : mixes) {
    if (other.typical > mix.typical && std::isfinite(other.bound))
      bound = std::max(bound, other.bound * mix.typical / other.typical);
  }
  return bound;
}

}  // namespace smalti::internal::engine
