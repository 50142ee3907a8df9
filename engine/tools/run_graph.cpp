#include "engine/tools/run_graph.h"

#include "engine/runtime/executor/executor.h"

namespace smalti::internal::engine {
namespace {

std::vector<TensorView> viewsOf(const std::vector<Tensor>& tensors) {
  std::vector<TensorView> views;
  for (const Tensor& tensor : tensors)
    views.push_back({tensor.type(), tensor.shape(), tensor.data()});
  return views;
}

}  // namespace

std::vector<Tensor> runGraph(Graph graph, std::shared_ptr<const Device> device,
                             const std::vector<Tensor>& inputs, const Settings& settings) {
  Executor executor(std::make_shared<CompiledGraph>(std::move(graph), std::move(device), settings));
  const Graph& fused = executor.graph().model().graph;
  const Shapes shapes = executor.outputShapes(viewsOf(inputs));
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < shapes.size(); ++i) {
    outputs.emplace_back(fused[fused.outputs[i].value].type, shapes[i]);
  }
  executor.run(viewsOf(inputs), viewsOf(outputs));
  return outputs;
}

}  // namespace smalti::internal::engine
