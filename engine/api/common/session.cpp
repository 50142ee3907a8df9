#include <algorithm>
#include <atomic>

#include "engine/api/common/session_state.h"
#include "engine/devices/cpu/shared_pools.h"
#include "ops/support/memory.h"
#include "ops/types/checked_bytes.h"

namespace smalti {

using namespace detail;

namespace {

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is given only the caller's own
const Tensor& tensorOf(const Tensor& tensor, const Port&, std::string_view) { return tensor; }

const Tensor& tensorOf(const Value& value, const Port& port, std::string_view role) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return *tensor;
  ops::invalidInput("{} \"{}\" is a sequence or an empty optional, where a tensor is needed", role,
                    port.name);
}

bool isOfNumbers(const Port& port) {
  return port.type != ElementType::String && !port.sequence && !port.optional;
}

/// For a port that is not a tensor of numbers, whose result a run cannot write in place.
void copyInto(const Tensor& into, const Value& value, const Port& port, const Model& model) {
  const Tensor& result = tensorOf(value, port, "output");
  if (into.type() != result.type() || into.shape() != result.shape()) {
    ops::invalidInput("output \"{}\" is {}{}, and these inputs give {}{}", port.name,
                      nameOf(into.type()), engine::listOf(into.shape()), nameOf(result.type()),
                      engine::listOf(result.shape()));
  }
  if (port.type == ElementType::String) {
    std::ranges::move(result.strings(), into.strings().begin());
  } else {
    model.copy(result, into);
  }
}

}  // namespace

Session::State::State(const Model& model, std::shared_ptr<const engine::ModelCode> code)
    : model(model),
      device(Access::stateOf(model).device()),
      threads(Access::stateOf(model).threads),
      runner(std::move(code)) {
  if (!Access::stateOf(model).hasGenerator()) return;
  const Tensor fresh = Access::wrap(ops::newGenerator());
  generator = model.allocate(fresh.type(), fresh.shape());
  model.copy(fresh, *generator);
}

template <class Given>
void Session::State::take(const std::vector<Given>& given) {
  const std::vector<Port>& ports = Access::stateOf(model).inputs;
  checkCount(given.size(), ports, "input");
  inputs.resize(ports.size() + (generator ? 1 : 0));
  extras.others.clear();
  extras.makeOutputs = nullptr;
  extras.receive = nullptr;
  extras.observe = nullptr;
  numberedStrings.clear();
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    if (port.sequence || port.optional) {
      extras.others.reserve(ports.size());  // So that none moves
      extras.others.push_back(contentOf(given[i], port, runner.workspace()));
      // An output may lie over an optional's tensor too.
      const auto* datum = std::get_if<engine::Datum>(&extras.others.back());
      inputs[i] =
          datum != nullptr ? engine::viewOf(datum->tensor, datum->onDevice) : engine::absentInput;
    } else if (const Tensor& tensor = tensorOf(given[i], port, "input");
               port.type != ElementType::String && !Access::stateOf(tensor).strings) {
      inputs[i] = viewOf(tensor, device);
    } else {
      numberedStrings.reserve(ports.size());  // So that none moves
      numberedStrings.push_back(
          engine::datumOf(contentOf(tensor, port, runner.workspace())).tensor);
      inputs[i] = engine::viewOf(numberedStrings.back());
    }
  }
  if (generator) inputs.back() = viewOf(*generator, device);
}
template void Session::State::take(const std::vector<Tensor>&);

void Session::State::take(const std::vector<Tensor>& given, const std::vector<Tensor>& tensors) {
  take(given);
  const std::vector<Port>& ports = Access::stateOf(model).outputs;
  checkCount(tensors.size(), ports, "output");
  outputs.resize(ports.size() + (generator ? 1 : 0));
  for (size_t position = 0; position < ports.size(); ++position) {
    if (isOfNumbers(ports[position])) {
      outputs[position] = viewOf(tensors[position], device);
      continue;
    }
    outputs[position] = engine::absentOutput;
    extras.receive = [this, &tensors](size_t i, const engine::Content& content) {
      const Port& port = model.outputs()[i];
      copyInto(tensors[i], valueOf(content, port, runner.workspace()), port, model);
    };
  }
  if (generator) outputs.back() = viewOf(*generator, device);
}

template <class Item>
std::vector<Item> Session::State::runForNew(const std::vector<Item>& given,
                                            const engine::Observer& observe) {
  take(given);
  std::vector<Item> made;
  extras.observe = observe;
  extras.makeOutputs = [this, &made](const engine::Shapes& shapes) {
    made.clear();
    outputs.clear();
    for (const Port& port : model.outputs()) {
      // Any other is replaced when it is received.
      const Tensor output = isOfNumbers(port) ? newOutput(port.type, shapes[made.size()])
                                              : Tensor(ElementType::Bool, {0});
      outputs.push_back(isOfNumbers(port) ? viewOf(output, device) : engine::absentOutput);
      made.emplace_back(output);
    }
    if (generator) outputs.push_back(viewOf(*generator, device));
    return engine::TensorViews(outputs);
  };
  extras.receive = [this, &made](size_t i, const engine::Content& content) {
    const Port& port = model.outputs()[i];
    const Value value = valueOf(content, port, runner.workspace());
    if constexpr (std::is_same_v<Item, Value>) {
      made[i] = value;
    } else {
      made[i] = tensorOf(value, port, "output");
    }
  };
  runner.run(inputs, {}, extras);
  extras.others.clear();
  return made;
}
template std::vector<Tensor> Session::State::runForNew(const std::vector<Tensor>&,
                                                       const engine::Observer&);
template std::vector<Value> Session::State::runForNew(const std::vector<Value>&,
                                                      const engine::Observer&);

Ticket Session::State::submit(Submitter::Request& request, const RunOptions& options,
                              Completion onDone) {
  // What can be refused without the runner is refused at once.
  checkCount(request.inputs.size(), model.inputs(), "input");
  checkCount(request.outputs.size(), model.outputs(), "output");
  std::ignore = obey(options);
  if (!submitter.hasRunsUnderWay()) runner.checkStates();
  request.options = options;
  request.onDone = std::move(onDone);
  return Ticket{submitter.submit()};
}

uint64_t Session::State::start(const Submitter::Request& request) {
  const ops::ThreadLimit limit(threads);
  take(request.inputs, request.outputs);
  return runner.submit(inputs, outputs, extras);
}

void Session::State::end(uint64_t run) {
  const ops::ThreadLimit limit(threads);
  runner.wait(run);
}

InOrder Session::State::inputsInOrder(const NamedTensors& named) {
  submitter.awaitThread();
  return {named, model, model.inputs(), arrangedInputs};
}

InOrder Session::State::outputsInOrder(const NamedTensors& named) {
  return {named, model, model.outputs(), arrangedOutputs};
}

size_t Session::State::stateNamed(std::string_view name) const {
  const std::vector<Port>& ports = model.states();
  const auto found = std::ranges::find(ports, name, &Port::name);
  if (found == ports.end()) ops::invalidInput("the model has no state \"{}\"", name);
  return found - ports.begin();
}

Tensor Session::State::newOutput(ElementType type, Shape shape) {
  const int64_t bytes = ops::checkedBytes(toEngine(type), shape);
  auto* result = results.find([&](const auto& earlier) {
    return earlier.first.use_count() == 1 && earlier.second >= bytes && earlier.second <= 2 * bytes;
  });
  std::atomic_thread_fence(std::memory_order_acquire);  // Another thread may have dropped it
  if (result == nullptr) result = &results.add({engine::allocateHost(bytes), bytes});
  return Access::wrap({toEngine(type), std::move(shape), result->first});
}

void Access::replaceCode(Session& session, std::shared_ptr<const engine::ModelCode> code) {
  session.state_ = std::make_unique<Session::State>(session.state_->model, std::move(code));
}

Session::Session(const Model& model) try
    : state_(new State(model, Access::stateOf(model).compiled)) {
} catch (...) {
  rethrowPublicly();
}

Session::Session(Session&&) noexcept = default;

Session& Session::operator=(Session&& other) noexcept {
  if (state_ && this != &other) state_->submitter.close(state_);
  state_ = std::move(other.state_);
  return *this;
}

Session::~Session() {
  if (state_) state_->submitter.close(state_);
}

std::vector<Shape> Session::outputShapes(const std::vector<Tensor>& inputs,
                                         const RunOptions& options) try {
  const ops::ThreadLimit limit = state_->enter();
  const engine::StopCheck stop = obey(options);
  state_->take(inputs);
  std::vector<Shape> shapes = state_->runner.outputShapes(state_->inputs, state_->extras);
  shapes.resize(state_->model.outputs().size());
  return shapes;
} catch (...) {
  rethrowPublicly();
}

std::vector<Tensor> Session::run(const std::vector<Tensor>& inputs, const RunOptions& options) try {
  const ops::ThreadLimit limit = state_->enter();
  const engine::StopCheck stop = obey(options);
  return state_->runForNew(inputs);
} catch (...) {
  rethrowPublicly();
}

std::vector<Value> Session::runValues(const std::vector<Value>& inputs,
                                      const RunOptions& options) try {
  const ops::ThreadLimit limit = state_->enter();
  const engine::StopCheck stop = obey(options);
  return state_->runForNew(inputs);
} catch (...) {
  rethrowPublicly();
}

void Session::run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                  const RunOptions& options) try {
  const ops::ThreadLimit limit = state_->enter();
  const engine::StopCheck stop = obey(options);
  state_->take(inputs, outputs);
  state_->runner.run(state_->inputs, state_->outputs, state_->extras);
} catch (...) {
  rethrowPublicly();
}

Ticket Session::submit(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                       const RunOptions& options, Completion onDone) try {
  Submitter::Request& request = state_->submitter.next();
  request.inputs = inputs;
  request.outputs = outputs;
  return state_->submit(request, options, std::move(onDone));
} catch (...) {
  rethrowPublicly();
}

void Session::wait(Ticket ticket) try {
  state_->submitter.wait(static_cast<uint64_t>(ticket));
} catch (...) {
  rethrowPublicly();
}

void Session::enqueue(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                      void* stream, const RunOptions& options) try {
  const ops::ThreadLimit limit = state_->enter();
  const engine::StopCheck stop = obey(options);
  state_->take(inputs, outputs);
  state_->runner.enqueue(state_->inputs, state_->outputs, stream, state_->extras);
} catch (...) {
  rethrowPublicly();
}

void Session::finish() try {
  state_->submitter.drain();
  state_->runner.finish();
  state_->submitter.reportFirst();
} catch (...) {
  rethrowPublicly();
}

void Session::releaseMemory() try {
  state_->submitter.rest();
  state_->extras = {};
  state_->numberedStrings.clear();
  state_->results.clear();
  state_->runner.release();
  engine::SharedPools::releaseIdleScratch();
  ops::returnFreedMemory();
} catch (...) {
  rethrowPublicly();
}

// By name

NamedTensors Session::runByName(const NamedTensors& inputs, const RunOptions& options) try {
  return withNames(run(state_->inputsInOrder(inputs), options), state_->model.outputs());
} catch (...) {
  rethrowPublicly();
}

std::vector<Shape> Session::outputShapesByName(const NamedTensors& inputs,
                                               const RunOptions& options) try {
  return outputShapes(state_->inputsInOrder(inputs), options);
} catch (...) {
  rethrowPublicly();
}

void Session::runByName(const NamedTensors& inputs, const NamedTensors& outputs,
                        const RunOptions& options) try {
  const InOrder ordered = state_->inputsInOrder(inputs);
  run(ordered, state_->outputsInOrder(outputs), options);
} catch (...) {
  rethrowPublicly();
}

Ticket Session::submitByName(const NamedTensors& inputs, const NamedTensors& outputs,
                             const RunOptions& options, Completion onDone) try {
  const Model& model = state_->model;
  Submitter::Request& request = state_->submitter.next();
  arrange(inputs, model, model.inputs(), request.inputs);
  arrange(outputs, model, model.outputs(), request.outputs);
  return state_->submit(request, options, std::move(onDone));
} catch (...) {
  rethrowPublicly();
}

void Session::enqueueByName(const NamedTensors& inputs, const NamedTensors& outputs, void* stream,
                            const RunOptions& options) try {
  const InOrder ordered = state_->inputsInOrder(inputs);
  enqueue(ordered, state_->outputsInOrder(outputs), stream, options);
} catch (...) {
  rethrowPublicly();
}

// States

void Session::resetStates() try {
  const ops::ThreadLimit limit = state_->enter();
  state_->runner.states().reset();
} catch (...) {
  rethrowPublicly();
}

Tensor Session::readState(std::string_view name) try {
  const ops::ThreadLimit limit = state_->enter();
  return Access::wrap(state_->runner.states().read(state_->stateNamed(name)));
} catch (...) {
  rethrowPublicly();
}

void Session::writeState(std::string_view name, const Tensor& value) try {
  const ops::ThreadLimit limit = state_->enter();
  state_->runner.states().write(state_->stateNamed(name), viewOf(value, state_->device));
} catch (...) {
  rethrowPublicly();
}

std::string deviceFailure(const Model& model) { return Access::stateOf(model).device().failure(); }

}  // namespace smalti
