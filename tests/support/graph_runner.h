#pragma once

#include "engine/compiler/service/model_compiler.h"
#include "engine/runtime/runner/runner.h"

namespace smalti::internal::tests {

inline engine::Runner runnerOf(Graph graph, std::shared_ptr<const engine::Device> device,
                               const engine::Settings& settings = {}) {
  return engine::Runner(engine::loadModel(std::move(graph), std::move(device), settings));
}

/// What a model that is one graph would run for some inputs.
struct Planned {
  const engine::GraphCode* graph;
  const engine::Bucket* bucket;
  engine::Plan plan;
};

inline Planned plannedFor(engine::Runner& runner, engine::TensorViews inputs) {
  Planned planned{};
  const auto note = [&](const engine::Segment&, engine::Executor& executor, auto, auto) {
    planned = {&executor.code(), &executor.bucket(), executor.plan()};
  };
  runner.outputShapes(inputs, {.observe = note});
  return planned;
}

}  // namespace smalti::internal::tests
