#include "engine/api/bridge.h"

namespace smalti {

using namespace detail;

namespace {

void view(const std::vector<Tensor>& tensors, const Model& model,
          std::vector<engine::TensorView>& views) {
  views.clear();
  for (const Tensor& tensor : tensors) {
    views.push_back(viewOf(tensor, *Access::stateOf(model).compiled.device()));
  }
}

}  // namespace

engine::Executor& Session::State::executorFor(const std::vector<Tensor>& tensors) {
  view(tensors, model, inputs);
  const engine::CompiledModel& compiled = Access::stateOf(model).compiled;
  if (!compiled.needsValues()) {
    const auto knowsThem = [&](const auto& executor) { return executor->knows(inputs); };
    if (const auto* known = executors.find(knowsThem)) return **known;
  }
  auto graph = compiled.graphFor(inputs);
  const auto runsIt = [&](const auto& executor) { return &executor->graph() == graph.get(); };
  if (const auto* known = executors.find(runsIt)) return **known;
  for (const auto& executor : executors) executor->finish();  // One may go, and its faults with it
  return *executors.add(std::make_unique<engine::Executor>(std::move(graph)));
}

engine::TensorViews Session::State::viewOutputs(const std::vector<Tensor>& tensors) {
  view(tensors, model, outputs);
  return outputs;
}

Session::Session(const Model& model) : state_(new State{model}) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

std::vector<Shape> Session::outputShapes(const std::vector<Tensor>& inputs) try {
  engine::Executor& executor = state_->executorFor(inputs);
  return executor.outputShapes(state_->inputs);
} catch (...) {
  rethrowPublicly();
}

std::vector<Tensor> Session::run(const std::vector<Tensor>& inputs) {
  std::vector<Tensor> outputs;
  for (Shape& shape : outputShapes(inputs)) {
    outputs.emplace_back(state_->model.outputs()[outputs.size()].type, std::move(shape));
  }
  run(inputs, outputs);
  return outputs;
}

void Session::run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) try {
  engine::Executor& executor = state_->executorFor(inputs);
  executor.run(state_->inputs, state_->viewOutputs(outputs));
} catch (...) {
  rethrowPublicly();
}

void Session::enqueue(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                      void* stream) try {
  engine::Executor& executor = state_->executorFor(inputs);
  executor.enqueue(state_->inputs, state_->viewOutputs(outputs), stream);
} catch (...) {
  rethrowPublicly();
}

void Session::finish() try {
  for (const auto& executor : state_->executors) executor->finish();
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
