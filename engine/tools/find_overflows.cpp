#include "engine/tools/tools.h"

#include <algorithm>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {

using enum ElementType;

OverflowFinder::OverflowFinder(Graph graph) : imported_(std::move(graph)) {
  for (const Value& value : imported_.values) {
    if (value.type == Float16) narrowByDesign_.insert(value.origins.begin(), value.origins.end());
  }
  runPassesSparing({});
}

void OverflowFinder::observe(const std::vector<Tensor>& inputs, Overflows& found) {
  const auto note = [&](const Overflows& seen, std::set<std::string> WideNodes::* kind) {
    for (const std::string& node : seen.nodes.*kind) {
      (found.nodes.*kind).insert(node);
      found.peaks[node] = std::max(found.peaks[node], seen.peaks.at(node));
    }
  };
  // Wide results change what matmuls read: a norm is folded into one only if its input is narrow.
  Overflows seen = measure(inputs);
  while (!std::ranges::includes(spared_, seen.nodes.results)) {
    note(seen, &WideNodes::results);
    runPassesSparing(found.nodes.results);
    seen = measure(inputs);
  }
  note(seen, &WideNodes::whole);
}

void OverflowFinder::runPassesSparing(const std::set<std::string>& results) {
  spared_ = results;
  graph_ = imported_;
  narrowed_.clear();
  hasSeenWeights_ = false;
  Refusals ignored;
  Regime regime;
  runPasses(graph_, {.mmaUnits = true, .precision = Float16, .wide = {results}}, regime, ignored);
  for (ValueId id = 0; id < graph_.values.size(); ++id) {
    Value& value = graph_[id];
    narrowed_.push_back(value.type == Float16 && !is<Input>(value) && !is<Constant>(value) &&
                        !narrowByDesign_.contains(labelOf(graph_, id)));
    if (narrowed_.back()) value.type = Float32;
  }
}

Overflows OverflowFinder::measure(const std::vector<Tensor>& inputs) {
  Overflows found;
  const auto inspect = [&](ValueId id, const TensorSource& source, const SymbolValues& symbols) {
    const auto check = [&](const Tensor& tensor, std::set<std::string>& nodes) {
      const double peak = largestFiniteIn(tensor);
      if (peak <= limit) return;
      double& known = found.peaks[*nodes.insert(labelOf(graph_, id)).first];
      known = std::max(known, peak);
    };
    // A copy that is made for a matmul is checked as its factor.
    if (narrowed_[id] && !graph_[id].numerics.staged) check(source(id), found.nodes.results);
    if (graph_[id].type != Float32) return;
    const Exprs factors = factorsOf(graph_[id].definition);
    // A recurrence's other factor is its own result.
    if (isOpaque(graph_[id]) && !factors.empty()) check(source(id), found.nodes.whole);
    for (const Expr& factor : factors) {
      if (hasSeenWeights_ && overConstants(graph_, factor)) continue;
      check(tabulate(Float32, collect(factor, Op::Axis), factor, source, symbols),
            found.nodes.whole);
    }
  };
  interpret(graph_, inputs, inspect);
  hasSeenWeights_ = true;
  return found;
}

}  // namespace smalti::internal::engine
