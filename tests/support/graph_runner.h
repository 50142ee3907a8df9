#pragma once

#include "engine/compiler/service/compiled_model.h"
#include "engine/runtime/runner/runner.h"

namespace smalti::internal::tests {

inline engine::Runner runnerOf(Graph graph, std::shared_ptr<const engine::Device> device,
                               const engine::Settings& settings = {}) {
  return engine::Runner(
      std::make_shared<engine::CompiledModel>(std::move(graph), std::move(device), settings));
}

/// What a model that is one graph would run for some inputs.
struct Planned {
  const engine::CompiledGraph* graph;
  std::shared_ptr<const engine::Bucket> bucket;
  engine::Plan plan;
};

inline Planned plannedFor(engine::Runner& runner, engine::TensorViews inputs) {
  Planned planned{};
  const auto note = [&](const engine::Segment&, engine::Executor& executor, auto, auto) {
    const engine::CompiledGraph& graph = engine::compiledGraphOf(executor.code());
    planned = {&graph, graph.bucketFor(executor.symbols()), executor.plan()};
  };
  runner.outputShapes(inputs, {.observe = note});
  return planned;
}

}  // namespace smalti::internal::tests
