#include <algorithm>
#include <atomic>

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

void addGenerator(const Tensor& generator, const std::vector<Port>& ports, std::string_view role,
                  std::vector<engine::TensorView>& views) {
  if (views.size() != ports.size())
    ops::invalidInput("the model has {} {}s, and {} were given", ports.size(), role, views.size());
  const ops::Tensor& words = Access::unwrap(generator);
  views.push_back(
      {words.type(), words.shape(), words.data(), generator.location() == Location::Device});
}

}  // namespace

Session::State::State(const Model& model) : model(model), states(Access::stateOf(model).compiled) {}

engine::Executor& Session::State::executorFor(const std::vector<Tensor>& tensors) {
  if (hasSegments())
    ops::unsupported("the host takes part in this model's runs, so they cannot be enqueued");
  view(tensors, model, inputs);
  if (generator) addGenerator(*generator, model.inputs(), "input", inputs);
  states.addInputs(inputs);
  const engine::CompiledModel& compiled = Access::stateOf(model).compiled;
  engine::Executor* last = executors.size() > 0 ? executors.begin()->get() : nullptr;
  if (last != nullptr && !compiled.needsValues() && last->graph().isPadded() == padded &&
      last->knows(inputs)) {
    return *last;
  }

  // Executors have queues of their own, and an input's value may be an earlier run's output.
  if (last != nullptr && compiled.needsValues()) last->drain();
  auto graph = compiled.graphFor(inputs, padded);
  if (last != nullptr && &last->graph() != graph.get()) last->drain();
  const auto runsIt = [&](const auto& executor) { return &executor->graph() == graph.get(); };
  if (const auto* known = executors.find(runsIt)) return **known;
  if (executors.size() == mostExecutors) (*std::prev(executors.end()))->finish();  // It is to go
  return *executors.add(std::make_unique<engine::Executor>(std::move(graph), states.spoilage()));
}

void Session::State::awaitShapeInputs(engine::ForeignStream stream) {
  const engine::CompiledModel& compiled = Access::stateOf(model).compiled;
  if (hasSegments() || !compiled.needsValues()) return;
  if (!waiter) waiter = compiled.device()->createQueue();
  waiter->divert(stream, [] {});
  waiter->finish();
}

engine::TensorViews Session::State::viewOutputs(engine::Executor& executor,
                                                const std::vector<Tensor>& tensors) {
  view(tensors, model, outputs);
  if (generator) addGenerator(*generator, model.outputs(), "output", outputs);
  if (!model.states().empty()) states.addOutputs(executor, inputs, outputs);
  return outputs;
}

void Session::State::runOn(engine::Executor& executor, const std::vector<Tensor>& into) {
  executor.run(inputs, viewOutputs(executor, into));
  states.advance();
}

std::vector<Shape> Session::State::outputShapes(const std::vector<Tensor>& tensors) {
  engine::Executor& executor = executorFor(tensors);
  std::vector<Shape> shapes =
      withoutStates(executor.outputShapes(inputs), Access::stateOf(model).compiled.states(),
                    &engine::StateBinding::output);
  shapes.resize(model.outputs().size());
  return shapes;
}

void Session::State::runGraph(const std::vector<Tensor>& tensors, const std::vector<Tensor>& into) {
  engine::Executor& executor = executorFor(tensors);
  try {
    runOn(executor, into);
  } catch (const ops::Error& error) {
    // Only a run can tell that the caches are padded. It leaves them as they were, so it may be
    // repeated on a graph that allows for that, unless it has written over its inputs.
    view(tensors, model, inputs);
    view(into, model, outputs);
    const auto isInput = [&](const auto& output) { return output.overlapsAny(inputs); };
    if (error.kind() != ops::ErrorKind::InvalidInput ||
        !Access::stateOf(model).compiled.needsFullCaches(executor.graph()) ||
        std::ranges::any_of(outputs, isInput)) {
      throw;
    }
    padded = true;
    try {
      runOn(executorFor(tensors), into);
    } catch (...) {
      padded = false;
      throw;
    }
  }
}

size_t Session::State::stateNamed(std::string_view name) const {
  const std::vector<Port>& ports = model.states();
  const auto found = std::ranges::find(ports, name, &Port::name);
  if (found == ports.end()) ops::invalidInput("the model has no state \"{}\"", name);
  return found - ports.begin();
}

void Session::State::drain() {
  for (const auto& executor : executors) executor->drain();
}

Tensor Session::State::newOutput(ElementType type, Shape shape) {
  const int64_t bytes = ops::Tensor(toEngine(type), shape, nullptr).bytes();
  auto* result = results.find([&](const auto& earlier) {
    return earlier.first.use_count() == 1 && earlier.second >= bytes && earlier.second <= 2 * bytes;
  });
  std::atomic_thread_fence(std::memory_order_acquire);  // Another thread may have dropped it
  if (result == nullptr) result = &results.add({engine::allocateHost(bytes), bytes});
  return Access::wrap({toEngine(type), std::move(shape), result->first});
}

Session::Session(const Model& model) try : state_(new State(model)) {
  if (!Access::stateOf(model).hasGenerator()) return;
  const Tensor fresh = Access::wrap(ops::newGenerator());
  state_->generator = model.allocate(fresh.type(), fresh.shape());
  model.copy(fresh, *state_->generator);
} catch (...) {
  rethrowPublicly();
}

Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

std::vector<Shape> Session::outputShapes(const std::vector<Tensor>& inputs,
                                         const RunOptions& options) try {
  const engine::StopCheck stop = obey(options);
  if (!state_->hasSegments()) return state_->outputShapes(inputs);
  std::vector<Shape> shapes;
  for (const Tensor& output : state_->runTensors(inputs)) shapes.push_back(output.shape());
  return shapes;
} catch (...) {
  rethrowPublicly();
}

std::vector<Tensor> Session::run(const std::vector<Tensor>& inputs, const RunOptions& options) try {
  const engine::StopCheck stop = obey(options);
  std::vector<Tensor> outputs;
  if (state_->hasSegments()) {
    outputs = state_->runTensors(inputs);
    state_->states.advance();
    return outputs;
  }
  for (Shape& shape : state_->outputShapes(inputs)) {
    outputs.push_back(
        state_->newOutput(state_->model.outputs()[outputs.size()].type, std::move(shape)));
  }
  state_->runGraph(inputs, outputs);
  return outputs;
} catch (...) {
  rethrowPublicly();
}

void Session::run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                  const RunOptions& options) try {
  const engine::StopCheck stop = obey(options);
  state_->hasSegments() ? state_->runInto(inputs, outputs) : state_->runGraph(inputs, outputs);
} catch (...) {
  rethrowPublicly();
}

Ticket Session::submit(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                       const RunOptions& options) try {
  const engine::StopCheck stop = obey(options);
  if (state_->hasSegments()) {
    state_->runInto(inputs, outputs);
    return Ticket{++state_->lastTicket};
  }
  engine::Executor& executor = state_->executorFor(inputs);
  executor.submit(state_->inputs, state_->viewOutputs(executor, outputs), state_->lastTicket + 1);
  state_->states.advance();
  return Ticket{++state_->lastTicket};
} catch (...) {
  rethrowPublicly();
}

void Session::wait(Ticket ticket) try {
  const auto number = static_cast<uint64_t>(ticket);
  if (number == 0 || number > state_->lastTicket)
    ops::invalidInput("the session never gave ticket {}", number);
  for (const auto& executor : state_->executors) executor->wait(number);
} catch (...) {
  rethrowPublicly();
}

void Session::enqueue(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                      void* stream, const RunOptions& options) try {
  const engine::StopCheck stop = obey(options);
  state_->awaitShapeInputs(stream);
  engine::Executor& executor = state_->executorFor(inputs);
  executor.enqueue(state_->inputs, state_->viewOutputs(executor, outputs), stream);
  state_->states.advance();
} catch (...) {
  rethrowPublicly();
}

void Session::finish() try {
  for (const auto& executor : state_->executors) executor->finish();  // Only the first has work
} catch (...) {
  rethrowPublicly();
}

void Session::resetStates() try {
  state_->drain();
  state_->states.reset();
  state_->padded = false;
} catch (...) {
  rethrowPublicly();
}

Tensor Session::readState(std::string_view name) try {
  state_->drain();
  return Access::wrap(state_->states.read(state_->stateNamed(name)));
} catch (...) {
  rethrowPublicly();
}

void Session::writeState(std::string_view name, const Tensor& value) try {
  state_->drain();
  state_->states.write(state_->stateNamed(name),
                       viewOf(value, *Access::stateOf(state_->model).compiled.device()));
} catch (...) {
  rethrowPublicly();
}

std::string deviceFailure(const Model& model) {
  return Access::stateOf(model).compiled.device()->failure();
}

}  // namespace smalti
