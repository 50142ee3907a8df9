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

/// The 97.5th percentile of Student's t, by Fisher's expansion: 3.18 for three degrees of freedom,
/// and 2.13 for fifteen.
double studentsT(double freedom) {
  return 1.96 + (2.372 + (2.823 + (2.556 + 1.590 / freedom) / freedom) / freedom) / freedom;
}

}  // namespace

double ErrorTally::add(const Tensor& actual, const Tensor& expected) {
  total_ += samples_.emplace_back(momentsOf(actual, expected));
  return samples_.back().relativeError();
}

double ErrorTally::lowestCosine() const {
  double lowest = 1;
  for (const Moments& sample : samples_) lowest = std::min(lowest, sample.cosine());
  return lowest;
}

double ErrorTally::medianError() const {
  std::vector<double> errors;
  for (const Moments& sample : samples_) errors.push_back(sample.relativeError());
  std::ranges::sort(errors);
  return errors.at((errors.size() - 1) / 2);
}

double ErrorTally::shareOf(size_t sample) const {
  const long double difference = samples_.at(sample).difference;
  return difference == 0 ? 0 : static_cast<double>(difference / total_.expected);
}

double ErrorTally::bound() const {
  SMALTI_CHECK(samples_.size() >= 4);
  const double error = relativeError(), count = static_cast<double>(samples_.size());
  if (error == 0 || std::isinf(error)) return error;
  // A sample deviates by a share of the mean size and not of its own, which may be near zero.
  double deviations = 0;
  for (const Moments& sample : samples_) {
    const long double excess = sample.difference - error * error * sample.expected;
    deviations += std::pow(static_cast<double>(excess / (total_.expected / count)), 2);
  }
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
