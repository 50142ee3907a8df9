#pragma once

// Where in a model the error of a changed form of it comes from.

#include <functional>

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

/// Relative errors round one node, as the API's NodeError has them.
struct ErrorGrowth {
  std::string node;
  double added, before, after;
};

/// Runs a variant of a model on one sample, which further inputs follow.
using RunVariant = std::function<std::vector<ops::Tensor>(const importers::OnnxModel& variant,
                                                          const std::vector<ops::Tensor>& further)>;

/// The nodes that add any error, the most first.
std::vector<ErrorGrowth> findErrorGrowth(const importers::OnnxModel& original,
                                         const RunVariant& runOriginal,
                                         const importers::OnnxModel& changed,
                                         const RunVariant& runChanged);

}  // namespace smalti::internal::engine
