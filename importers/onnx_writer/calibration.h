#pragma once

// What sample inputs show of a model's activations, and what the quantiser makes of that.

#include "importers/onnx_writer/sites.h"

namespace smalti::internal::importers {

class Calibration {
 public:
  void watch(const Sites& sites);
  /// The model with other outputs, which are for `observe`.
  OnnxModel probe(ModelEditor editor) const;
  void observe(const std::vector<Tensor>& statistics);
  /// Gives the activations, which must all be watched, what has been observed of them.
  void describe(Sites& sites) const;

 private:
  using Key = std::tuple<std::string, bool, size_t>;
  static Key keyOf(const Activation& x) { return {x.name, x.isImage, x.low.size()}; }

  std::map<Key, Activation> watched_;
};

/// For each channel of `x` and its family, what it is multiplied by: halfway, in proportion,
/// between giving all channels of the activations one range and giving all those of the weights one
/// norm.
std::vector<float> smoothingOf(const Activation& x, const Sites& sites);

/// How much an error in each column of a weight matters.
std::vector<float> importanceOf(const SharedWeight& weight, const Sites& sites);

}  // namespace smalti::internal::importers
