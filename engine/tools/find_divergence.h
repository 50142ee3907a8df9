#pragma once

#include "engine/tools/run_graph.h"

namespace smalti::internal::engine {

struct Divergence {
  std::vector<double> errors;  ///< Relative L2, for each of the graph's outputs
  /// If any is over the tolerance: the value at which results first part, and the error there.
  std::vector<std::string> origins;
  double error = 0;
};

/// Runs `graph` on `device` and in the interpreter. If they disagree, it bisects: it cuts the graph
/// after some value, makes outputs of all that crosses the cut, and compares those.
Divergence findDivergence(const ops::Graph& graph, const std::shared_ptr<const Device>& device,
                          const std::vector<ops::Tensor>& inputs, const Settings& settings,
                          double tolerance);

}  // namespace smalti::internal::engine
