#pragma once

#include <string>
#include <vector>

#include "ops/graph/graph.h"

namespace smalti::internal::tests {

/// A model of ONNX operators with random attributes, and inputs for it.
struct RandomModel {
  std::string text;  ///< An input whose name starts with W is a weight
  ops::Graph graph;
  std::vector<ops::Tensor> inputs;
};

struct RandomLimits {
  int64_t elements = 200000;  ///< Of one tensor
  /// The significand of the narrowest type in use. Comparisons, roundings and other steps at which
  /// a small error becomes a large one are applied only to values that it holds exactly.
  int exactBits = 24;
};

/// Its dimensions are odd, unit, empty, large or symbolic. Some seeds put NaNs and infinities in
/// the inputs.
RandomModel randomModel(unsigned seed, const RandomLimits& limits = {});

}  // namespace smalti::internal::tests
