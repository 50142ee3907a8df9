#include "engine/execution/executor.h"

#include <algorithm>
#include <cstring>

#include "engine/execution/tune.h"
#include "engine/planning/kernel_cost.h"
#include "engine/support/text.h"
#include "ops/error.h"
#include "ops/interpreter.h"

namespace smalti::engine {
namespace {

using codegen::Fault;

constexpr size_t mostPrepared = 64;

int64_t sizeOf(const TensorView& tensor) {
  int64_t bytes = bytesOf(tensor.type);
  for (const int64_t extent : tensor.shape) bytes *= extent;
  return bytes;
}

bool hasShape(const TensorView& tensor, const std::vector<int64_t>& shape) {
  return std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.end());
}

bool overlapsAny(const TensorView& tensor, TensorViews others) {
  return std::any_of(others.begin(), others.end(), [&](const TensorView& other) {
    return tensor.data < other.data + sizeOf(other) && other.data < tensor.data + sizeOf(tensor);
  });
}

void checkTypes(const Graph& graph, const std::vector<Port>& ports, TensorViews tensors,
                std::string_view role) {
  if (tensors.size() != ports.size()) {
    invalidInput("the model has {} {}s, and {} were given", ports.size(), role, tensors.size());
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    const ElementType type = graph[ports[i].value].type;
    if (tensors[i].type != type) {
      invalidInput("{} \"{}\" is {}, and the model's is {}", role, ports[i].name,
                   nameOf(tensors[i].type), nameOf(type));
    }
  }
}

}  // namespace

Executor::Executor(std::shared_ptr<const CompiledGraph> graph)
    : graph_(std::move(graph)), queue_(graph_->device().createQueue()), prepared_(mostPrepared) {
  const FusedModel& model = graph_->model();
  const size_t words = model.kernels.size() + 1;
  faults_ = graph_->device().allocate(words * sizeof(Fault), MemoryKind::Pinned);
  std::fill_n(faults(), words, Fault::None);
  staging_.resize(model.graph.inputs.size() + model.graph.outputs.size());
  places_.resize(staging_.size() + 1);
  addresses_.resize(model.graph.values.size());
}

Executor::~Executor() {
  try {
    queue_->finish();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nothing is running on a failed device
  }
}

Fault* Executor::faults() const { return reinterpret_cast<Fault*>(faults_.get()); }

Executor::Prepared* Executor::findPrepared(TensorViews inputs) {
  return prepared_.find([&](const Prepared& prepared) {
    const Shapes& shapes = prepared.inputShapes;
    return std::equal(inputs.begin(), inputs.end(), shapes.begin(), shapes.end(), hasShape);
  });
}

Executor::Prepared& Executor::prepare(TensorViews inputs) {
  const Graph& graph = graph_->model().graph;
  checkTypes(graph, graph.inputs, inputs, "input");
  if (Prepared* known = findPrepared(inputs)) return *known;

  Prepared prepared;
  for (const TensorView& input : inputs) {
    prepared.inputShapes.emplace_back(input.shape.begin(), input.shape.end());
  }
  const SymbolValues symbols = bindSymbols(graph, prepared.inputShapes);
  for (const Port& output : graph.outputs) {
    prepared.outputShapes.push_back(evaluate(graph[output.value].shape, symbols));
  }
  prepared.schedule = graph_->scheduleFor(symbols);
  if (prepared_.size() == mostPrepared) queue_->finish();  // The one that goes may be running
  return prepared_.add(std::move(prepared));
}

Shapes Executor::outputShapes(TensorViews inputs) { return prepare(inputs).outputShapes; }

std::shared_ptr<const Schedule> Executor::scheduleFor(TensorViews inputs) {
  return prepare(inputs).schedule;
}

void Executor::checkOutputs(const Prepared& prepared, TensorViews outputs) const {
  const Graph& graph = graph_->model().graph;
  checkTypes(graph, graph.outputs, outputs, "output");
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!hasShape(outputs[i], prepared.outputShapes[i])) {
      invalidInput("output \"{}\" has shape {}, and these inputs give {}", graph.outputs[i].name,
                   listOf(outputs[i].shape), listOf(prepared.outputShapes[i]));
    }
    if (overlapsAny(outputs[i], outputs.first(i))) {
      invalidInput("output \"{}\" shares memory with another output", graph.outputs[i].name);
    }
  }
}

bool Executor::isResident(const TensorView& tensor) const {
  return tensor.onDevice || graph_->device().usesHostMemory();
}

void Executor::checkResident(TensorViews inputs, TensorViews outputs) const {
  for (const TensorViews tensors : {inputs, outputs}) {
    for (const TensorView& tensor : tensors) {
      if (isResident(tensor)) continue;
      invalidInput("only a blocking run takes host tensors; put them on {} first",
                   graph_->device().name());
    }
  }
}

std::byte* Executor::reserve(Reserve& reserve, int64_t bytes, MemoryKind kind) {
  if (bytes > reserve.bytes) {
    queue_->finish();
    reserve = {};
    reserve = {graph_->device().allocate(std::max(bytes, memoryAlignment), kind), bytes};
  }
  return reserve.memory.get();
}

std::byte* Executor::placeFor(size_t port, const TensorView& tensor, bool mustStage) {
  const int64_t bytes = sizeOf(tensor);
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % codegen::bufferAlignment == 0;
  if (isResident(tensor) && aligned && bytes > 0 && !mustStage) return tensor.data;
  if (!isResident(tensor)) reserve(staging_[port].pinned, bytes, MemoryKind::Pinned);
  return reserve(staging_[port].device, bytes, MemoryKind::Device);
}

void Executor::upload(size_t port, const TensorView& input) {
  const int64_t bytes = sizeOf(input);
  if (isResident(input)) {
    if (places_[port] != input.data) queue_->copy(places_[port], input.data, bytes);
    return;
  }
  // In pieces, so that the device fetches one while the host pins the next.
  constexpr int64_t piece = 512 << 10;
  std::byte* pinned = staging_[port].pinned.memory.get();
  for (int64_t offset = 0; offset < bytes; offset += piece) {
    const int64_t size = std::min(piece, bytes - offset);
    std::memcpy(pinned + offset, input.data + offset, size);
    queue_->copy(places_[port] + offset, pinned + offset, size);
  }
}

void Executor::bind(Prepared& prepared) {
  const FusedModel& model = graph_->model();
  const Plan& plan = prepared.schedule->plan;
  size_t port = 0;
  for (const Port& input : model.graph.inputs) addresses_[input.value] = places_[port++];
  for (const Port& output : model.graph.outputs) addresses_[output.value] = places_[port++];
  for (const Slot& slot : plan.slots) {
    if (slot.inArena) addresses_[slot.value] = places_.back() + slot.offset;
  }
  if (prepared.bound == places_) return;

  const std::vector<CompiledKernel>& kernels = prepared.schedule->bucket->kernels;
  if (prepared.bound.empty()) {
    prepared.launches.clear();
    for (const Step& step : plan.steps) {
      Launch& launch = prepared.launches.emplace_back(makeLaunch(
          model, kernels[step.kernel], plan.symbols, addresses_, faults() + step.kernel));
      launch.stream = step.stream;
      launch.after = step.after;
    }
    prepared.recording = queue_->record(prepared.launches, graph_->settings().stepByStep);
  } else {
    prepared.bound.clear();  // So that a failure part of the way leads to a new recording
    for (int i = 0; i < std::ssize(plan.steps); ++i) {
      Launch& launch = prepared.launches[i];
      if (bindAddresses(launch, model, kernels[plan.steps[i].kernel], addresses_)) {
        prepared.recording->rebind(i, launch);
      }
    }
  }
  prepared.bound = places_;
}

Workbench Executor::workbench(const Prepared& prepared) {
  return {*graph_,    *prepared.schedule, *queue_,
          addresses_, prepared.launches,  faults() + graph_->model().kernels.size()};
}

Executor::Prepared& Executor::stage(TensorViews inputs, TensorViews outputs) {
  Prepared* prepared = &prepare(inputs);
  checkOutputs(*prepared, outputs);
  size_t port = 0;
  for (const TensorView& input : inputs) {
    places_[port] = placeFor(port, input, false);
    upload(port++, input);
  }
  for (const TensorView& output : outputs) {
    places_[port] = placeFor(port, output, overlapsAny(output, inputs));
    ++port;
  }
  while (true) {
    places_.back() = reserve(arena_, prepared->schedule->plan.arenaBytes, MemoryKind::Device);
    bind(*prepared);
    const Bucket& bucket = *prepared->schedule->bucket;
    if (!graph_->settings().tune || bucket.tuned) return *prepared;

    graph_->retune(bucket.limits, [&](ProgramLoader& loader, WeightStore& weights) {
      return tune(workbench(*prepared), loader, weights);
    });
    queue_->finish();
    prepared_.clear();
    prepared = &prepare(inputs);
  }
}

void Executor::start(TensorViews inputs, TensorViews outputs) {
  stage(inputs, outputs).recording->replay();
  size_t port = inputs.size();
  for (const TensorView& output : outputs) {
    std::byte* to = isResident(output) ? output.data : staging_[port].pinned.memory.get();
    if (to != places_[port]) queue_->copy(to, places_[port], sizeOf(output));
    ++port;
  }
}

void Executor::run(TensorViews inputs, TensorViews outputs) {
  start(inputs, outputs);
  finish();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (isResident(outputs[i])) continue;
    std::copy_n(staging_[inputs.size() + i].pinned.memory.get(), sizeOf(outputs[i]),
                outputs[i].data);
  }
}

void Executor::enqueue(TensorViews inputs, TensorViews outputs, ForeignStream stream) {
  checkResident(inputs, outputs);
  const auto work = [&] { start(inputs, outputs); };
  queue_->divert(stream, std::cref(work));
}

void Executor::finish() {
  queue_->finish();
  const std::vector<codegen::Kernel>& kernels = graph_->model().kernels;
  for (size_t kernel = 0; kernel < kernels.size(); ++kernel) {
    const Fault fault = faults()[kernel];
    if (fault == Fault::None) continue;
    std::fill_n(faults(), kernels.size(), Fault::None);
    invalidInput("{} in {}",
                 fault == Fault::DivisionByZero ? "an integer is divided by zero"
                                                : "an index is out of range",
                 originsOf(kernels[kernel]));
  }
}

double Executor::time(TensorViews inputs, TensorViews outputs, int runs) {
  checkResident(inputs, outputs);
  stage(inputs, outputs);
  const double seconds = queue_->time([&] {
    for (int run = 0; run < runs; ++run) start(inputs, outputs);
  });
  finish();
  return seconds;
}

std::vector<double> Executor::timeSteps(TensorViews inputs, TensorViews outputs) {
  // In the plan's order, so that each step finds the values that it meets in a real run.
  const Workbench bench = workbench(stage(inputs, outputs));
  std::vector<double> seconds;
  for (const Launch& launch : bench.launches) seconds.push_back(bench.time(launch));
  finish();
  return seconds;
}

}  // namespace smalti::engine
