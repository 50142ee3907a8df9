#include "engine/compiler/paging/check_causality.h"

#include <algorithm>

#include "engine/compiler/paging/decoder_inputs.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/library/common/graph_builder.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

/// The mildest mask in use is -10,000, and no bias that is meant as one comes near.
constexpr double leastMask = 1000;

/// For each head, whether the first query gives the second key any weight.
Value seesNext(const Attention& it) {
  const Shape heads = extentsOf(it.batch);
  const auto scoreOf = [&](int key) {
    return substitute(it.score, joined({it.batch, {it.query, it.key, it.product}}),
                      joined({axesOf(heads), {0, key, zeroOf(it.product.type())}}));
  };
  return {ElementType::Bool, heads, Map{scoreOf(1) > scoreOf(0) - leastMask}};
}

/// The token zero, twice, with no padding.
Tensor promptFor(const Graph& graph, const Port& port) {
  Tensor tensor(graph[port.value].type, staticSizes(graph[port.value].shape).value());
  const InputRole role = roleOf(port.name);
  if (role == InputRole::Mask) tensor.set(0, 1);
  if (role != InputRole::Tokens && role != InputRole::Past) tensor.set(1, 1);
  return tensor;
}

}  // namespace

void checkCausality(const importers::OnnxModel& model) {
  for (const importers::Declaration& input : model.inputs()) {
    if (roleOf(input.name) == InputRole::Tokens && input.shape.back() == 1) return;  // No prompts
  }
  // With only the scores' masks as its outputs, the graph needs none of its layers.
  Graph graph = importDecoder(model, {0, 0}, 2);
  Refusals refusals;
  simplify(graph);
  tidy(graph);
  recogniseAttention(graph, {}, refusals);
  graph.outputs.clear();
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    const auto* it = std::get_if<Attention>(&graph[id].definition);
    // A third key is an attention sink.
    if (it == nullptr || it->query.extent() != 2 ||
        (it->key.extent() != 2 && it->key.extent() != 3))
      continue;
    const std::string label = labelOf(graph, id);
    graph.outputs.push_back({label, graph.add(seesNext(*it))});
  }
  tidy(graph);
  const std::vector<Tensor> seen =
      interpret(graph, mapped(graph.inputs, [&](const Port& it) { return promptFor(graph, it); }));
  for (size_t which = 0; which < seen.size(); ++which) {
    if (std::ranges::any_of(seen[which].as<bool>(), std::identity())) {
      unsupported("{} lets a token see the one after it, and a generator needs a causal model",
                  graph.outputs[which].name);
    }
  }
}

}  // namespace smalti::internal::engine
