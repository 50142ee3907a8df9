#pragma once

#include <map>

#include "engine/support/wide_nodes.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

struct Overflows {
  WideNodes nodes;
  std::map<std::string, double> peaks;  ///< The largest magnitude met, for each of those
};

/// Finds what would not fit if a graph ran with Float16 as its precision. It looks at the values
/// that the passes would narrow, after they have folded scales and merged nodes, and computes them
/// in Float32 with the interpreter; so it needs no device, and a mask raises no alarm.
class OverflowFinder {
 public:
  /// A quarter of Float16's largest number, since samples are not the worst that inputs can do.
  static constexpr double limit = 0x1p14;

  explicit OverflowFinder(ops::Graph graph);

  /// Adds the nodes that these inputs take beyond the limit.
  void observe(const std::vector<ops::Tensor>& inputs, Overflows& found);

 private:
  void runPassesSparing(const std::set<std::string>& results);
  Overflows measure(const std::vector<ops::Tensor>& inputs);

  ops::Graph imported_;
  ops::Graph graph_;  ///< After the passes
  std::set<std::string> spared_;
  std::vector<bool> narrowed_;            ///< By value. Here they have their Float32 type back.
  std::set<std::string> narrowByDesign_;  ///< The nodes that the model itself makes Float16
  bool hasSeenWeights_ = false;
};

}  // namespace smalti::internal::engine
