#include "engine/tools/tools.h"

#include <algorithm>
#include <set>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/service/model_compiler.h"
#include "engine/runtime/runner/runner.h"
#include "engine/tensors/tensors.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

bool isComputed(const Value& value) { return !is<Input>(value) && !is<Constant>(value); }

Graph cutAfter(const Graph& graph, ValueId last) {
  std::set<ValueId> crossing{last};
  for (ValueId id = last + 1; id < std::ssize(graph.values); ++id) {
    for (const ValueId operand : operandsOf(graph[id].definition)) crossing.insert(operand);
  }
  for (const Port& output : graph.outputs) crossing.insert(output.value);
  Graph cut = graph;
  cut.outputs.clear();
  for (const ValueId id : crossing) {
    if (id <= last && isComputed(graph[id])) cut.outputs.push_back({std::to_string(id), id});
  }
  tidy(cut);
  return cut;
}

double largestOf(const std::vector<double>& errors) {
  return errors.empty() ? 0 : *std::ranges::max_element(errors);
}

}  // namespace

std::vector<Tensor> runGraph(Graph graph, std::shared_ptr<const Device> device,
                             const std::vector<Tensor>& inputs, const Settings& settings) {
  const auto model = loadModel(std::move(graph), std::move(device), settings);
  std::vector<Tensor> outputs;
  std::vector<TensorView> inputViews, outputViews;
  for (const Tensor& input : inputs) inputViews.push_back(viewOf(input));
  Runner runner(model);
  for (const auto& shape : runner.outputShapes(inputViews))
    outputs.emplace_back(model->outline().outputs[outputs.size()].type, shape);
  for (const Tensor& output : outputs) outputViews.push_back(viewOf(output));
  runner.run(inputViews, outputViews);
  return outputs;
}

Divergence findDivergence(const Graph& graph, const std::shared_ptr<const Device>& device,
                          const std::vector<Tensor>& inputs, const Settings& settings,
                          double tolerance) {
  const auto errorsOf = [&](const Graph& part) {
    const std::vector<Tensor> actual = runGraph(part, device, inputs, settings);
    const std::vector<Tensor> expected = interpret(part, inputs);
    std::vector<double> errors;
    for (size_t i = 0; i < actual.size(); ++i)
      errors.push_back(relativeError(actual[i], expected[i]));
    return errors;
  };
  Divergence divergence{errorsOf(graph)};
  divergence.error = largestOf(divergence.errors);
  std::vector<ValueId> computed;
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    if (isComputed(graph[id])) computed.push_back(id);
  }
  if (divergence.error <= tolerance || computed.empty()) return divergence;

  const auto agreesUpTo = [&](ValueId last) {
    const double error = largestOf(errorsOf(cutAfter(graph, last)));
    if (error > tolerance) divergence.error = error;
    return error <= tolerance;
  };
  const ValueId first = *std::partition_point(computed.begin(), computed.end() - 1, agreesUpTo);
  divergence.origins = graph[first].origins;
  return divergence;
}

}  // namespace smalti::internal::engine
