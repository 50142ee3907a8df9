#pragma once

#include <vector>

#include "engine/tensors/tensors.h"

namespace smalti::internal::engine {

/// How far one output of a changed model is from the original's, over any number of samples.
class ErrorTally {
 public:
  /// Infinities and NaNs count for nothing where both have them, and otherwise without limit.
  /// Returns this sample's relative error.
  double add(const ops::Tensor& actual, const ops::Tensor& expected);

  /// L2, over all the samples.
  double relativeError() const { return total_.relativeError(); }
  /// Of the samples' own relative errors.
  double medianError() const;
  /// One sample's part of its square. They are numbered as they were added.
  double shareOf(size_t sample) const;
  double lowestCosine() const;

  /// What the error on further samples of the same kind is expected to stay under. It adds to the
  /// squared error a one-sided 97.5% prediction interval for one more sample, so it is wide if the
  /// samples are few or their errors differ. Many further samples together vary far less than one.
  /// There must be at least four.
  double bound() const;

 private:
  Moments total_;
  std::vector<Moments> samples_;
};

/// What the samples showed of one of several mixes that round different nodes to the same type.
struct MixErrors {
  double typical;  ///< The median sample's
  double bound;
};

/// The largest bound that one of `mixes` has had although a coarser one did far better. That proves
/// a jump in the model's function, which rounding less would not make smaller. Zero if none has.
double largestJump(const std::vector<MixErrors>& mixes);

/// An input near a jump may land on either side in each mix, so a search would find the mixes that
/// are lucky on the samples. This bound is therefore at least the largest jump, and has at least
/// the margin, in proportion to the typical error, that any coarser one of `mixes` has needed.
double boundAmong(const MixErrors& mix, const std::vector<MixErrors>& mixes);

}  // namespace smalti::internal::engine
