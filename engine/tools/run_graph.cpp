#include "engine/tools/tools.h"

#include "engine/compiler/service/compiled_model.h"
#include "engine/runtime/runner/runner.h"

namespace smalti::internal::engine {

std::vector<Tensor> runGraph(Graph graph, std::shared_ptr<const Device> device,
                             const std::vector<Tensor>& inputs, const Settings& settings) {
  const auto model = std::make_shared<CompiledModel>(std::move(graph), std::move(device), settings);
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

}  // namespace smalti::internal::engine
