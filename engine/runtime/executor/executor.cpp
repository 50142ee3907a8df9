#include "engine/runtime/executor/executor.h"

#include <algorithm>

#include "engine/compiler/tuning/tune.h"
#include "engine/runtime/plan/kernel_cost.h"
#include "engine/support/stop.h"
#include "engine/support/text.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using codegen::Fault;

constexpr size_t mostPrepared = 64;
/// One being uploaded, one computed and one downloaded.
constexpr size_t mostSubmitted = 3;

bool hasShape(const TensorView& tensor, const std::vector<int64_t>& shape) {
  return std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.end());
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

std::string describe(Fault fault, const codegen::Kernel& kernel) {
  if (fault == Fault::Overflow) {
    return fmt::format(
        "a number overflows float16 in {}: keep those nodes in float32 with --wide "
        "(Options::wideNodes), "
        "find all such nodes with --samples, or use bf16",
        originsOf(kernel));
  }
  const bool division = fault == Fault::DivisionByZero;
  return fmt::format("{} in {}",
                     division ? "an integer is divided by zero" : "an index is out of range",
                     originsOf(kernel));
}

}  // namespace

Executor::Executor(std::shared_ptr<const CompiledGraph> graph, Spoilage* spoilage)
    : graph_(std::move(graph)),
      spoilage_(spoilage),
      queue_(graph_->device().createQueue()),
      prepared_(mostPrepared) {
  const Graph& fused = graph_->model().graph;
  places_.resize(fused.inputs.size() + fused.outputs.size() + 2);
  addresses_.resize(fused.values.size());
  addFlight();
}

Executor::~Executor() {
  try {
    drain();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody left to tell
  }
}

Fault* Executor::faults() const { return reinterpret_cast<Fault*>(places_[places_.size() - 2]); }

Executor::Flight& Executor::addFlight() {
  const Device& device = graph_->device();
  const size_t words = graph_->model().kernels.size() + 1;
  const Memory faults = device.allocate(words * sizeof(Fault), MemoryKind::Pinned);
  std::fill_n(reinterpret_cast<Fault*>(faults.get()), words, Fault::None);
  return flights_.emplace_back(Flight{Lane(device, *queue_, !flights_.empty()), faults});
}

Executor::Flight& Executor::idleFlight() {
  const auto isOlder = [](const Flight& a, const Flight& b) { return a.ticket < b.ticket; };
  const auto oldest = std::min_element(flights_.begin() + 1, flights_.end(), isOlder);
  if (oldest != flights_.end() && oldest->ticket == 0) return *oldest;
  if (flights_.size() <= mostSubmitted) return addFlight();
  land(*oldest);
  return *oldest;
}

Executor::Prepared* Executor::findPrepared(TensorViews inputs) {
  return prepared_.find([&](const Prepared& prepared) {
    const Shapes& shapes = prepared.inputShapes;
    return std::equal(inputs.begin(), inputs.end(), shapes.begin(), shapes.end(), hasShape);
  });
}

bool Executor::knows(TensorViews inputs) {
  if (findPrepared(inputs) != nullptr) return true;
  const Graph& graph = graph_->model().graph;
  const auto admits = [](const Expr& size, int64_t given) {
    return given >= size.bounds().low && given <= size.bounds().high;
  };
  const auto takes = [&](const Port& port, const TensorView& input) {
    return std::ranges::equal(graph[port.value].shape, input.shape, admits);
  };
  return graph_->lengthens() && std::ranges::equal(graph.inputs, inputs, takes);
}

Executor::Sizes Executor::sizesFor(Shapes inputShapes) const {
  const Graph& graph = graph_->model().graph;
  Sizes sizes{.inputShapes = std::move(inputShapes)};
  sizes.symbols = bindSymbols(graph, sizes.inputShapes);
  for (const Port& output : graph.outputs) {
    sizes.outputShapes.push_back(evaluate(graph[output.value].shape, sizes.symbols));
  }
  return sizes;
}

Executor::Prepared& Executor::prepare(TensorViews inputs) {
  graph_->device().checkProcess();
  const Graph& graph = graph_->model().graph;
  checkTypes(graph, graph.inputs, inputs, "input");
  if (Prepared* known = findPrepared(inputs)) return *known;

  Shapes shapes;
  for (const TensorView& input : inputs)
    shapes.emplace_back(input.shape.begin(), input.shape.end());
  Prepared prepared{sizesFor(std::move(shapes))};
  prepared.schedule = graph_->scheduleFor(prepared.symbols);
  const auto sameSchedule = [&](const Prepared& it) { return it.schedule == prepared.schedule; };
  if (Prepared* roomy = prepared_.find(sameSchedule)) {
    static_cast<Sizes&>(*roomy) = std::move(prepared);
    roomy->resized = true;
    return *roomy;
  }
  if (prepared_.size() == mostPrepared) queue_->finish();  // The one that goes may be running
  return prepared_.add(std::move(prepared));
}

const Shapes& Executor::outputShapes(TensorViews inputs) { return prepare(inputs).outputShapes; }

Schedule Executor::exactSchedule(const Prepared& prepared) {
  Schedule exact = *prepared.schedule;
  exact.plan.symbols = prepared.symbols;
  return exact;
}

std::shared_ptr<const Schedule> Executor::scheduleFor(TensorViews inputs) {
  const Prepared& prepared = prepare(inputs);
  return graph_->lengthens() ? std::make_shared<Schedule>(exactSchedule(prepared))
                             : prepared.schedule;
}

void Executor::checkOutputs(const Prepared& prepared, TensorViews outputs) const {
  const Graph& graph = graph_->model().graph;
  checkTypes(graph, graph.outputs, outputs, "output");
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!hasShape(outputs[i], prepared.outputShapes[i])) {
      invalidInput("output \"{}\" has shape {}, and these inputs give {}", graph.outputs[i].name,
                   listOf(outputs[i].shape), listOf(prepared.outputShapes[i]));
    }
    if (outputs[i].overlapsAny(outputs.first(i))) {
      invalidInput("output \"{}\" shares memory with another output", graph.outputs[i].name);
    }
  }
}

void Executor::checkNotPageable(TensorViews inputs, TensorViews outputs) const {
  const Device& device = graph_->device();
  for (const TensorViews tensors : {inputs, outputs}) {
    for (const TensorView& tensor : tensors) {
      if (tensor.onDevice || tensor.pinned || device.usesHostMemory()) continue;
      invalidInput("these tensors must be on {} or pinned; run and submit take any", device.name());
    }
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
  if (prepared.bound == places_ && !prepared.resized) return;

  const std::vector<CompiledKernel>& kernels = prepared.schedule->bucket->kernels;
  if (prepared.bound.empty()) {
    prepared.launches.clear();
    for (const Step& step : plan.steps) {
      Launch& launch = prepared.launches.emplace_back(makeLaunch(
          model, kernels[step.kernel], plan.symbols, addresses_, faults() + step.kernel));
      if (graph_->lengthens()) bindSizes(launch, model, kernels[step.kernel], prepared.symbols);
      launch.stream = step.stream;
      launch.after = step.after;
    }
    prepared.recording = queue_->record(prepared.launches, graph_->settings().stepByStep);
  } else {
    prepared.bound.clear();  // So that a failure part of the way leads to a new recording
    for (int i = 0; i < std::ssize(plan.steps); ++i) {
      Launch& launch = prepared.launches[i];
      const int kernel = plan.steps[i].kernel;
      const bool resized =
          prepared.resized && bindSizes(launch, model, kernels[kernel], prepared.symbols);
      if (bindAddresses(launch, model, kernels[kernel], addresses_, faults() + kernel) || resized) {
        prepared.recording->rebind(i, launch);
      }
    }
  }
  prepared.bound = places_;
  prepared.resized = false;
}

Workbench Executor::workbench(const Prepared& prepared, const Schedule& exact) {
  return {*graph_,           exact,
          *queue_,           addresses_,
          prepared.launches, faults() + graph_->model().kernels.size()};
}

Executor::Prepared& Executor::stage(Flight& flight, TensorViews inputs, TensorViews outputs) {
  Prepared* prepared = &prepare(inputs);
  checkOutputs(*prepared, outputs);
  for (Flight& other : flights_) {
    if (&other != &flight && (other.lane.owes(inputs) || other.lane.owes(outputs))) land(other);
  }
  if (spoilage_ != nullptr) spoilage_->check();
  flight.lane.bringIn(inputs, outputs, places_);
  places_[places_.size() - 2] = flight.faults.get();
  while (true) {
    places_.back() = arena_.atLeast(prepared->schedule->plan.arenaBytes, graph_->device(),
                                    MemoryKind::Device, *queue_);
    bind(*prepared);
    const Bucket& bucket = *prepared->schedule->bucket;
    if (!graph_->settings().tune || bucket.tuned) return *prepared;

    graph_->retune(bucket.limits, [&](ProgramLoader& loader, WeightStore& weights) {
      return tune(workbench(*prepared, exactSchedule(*prepared)), loader, weights);
    });
    queue_->finish();
    prepared_.clear();
    prepared = &prepare(inputs);
  }
}

Executor::Prepared& Executor::start(Flight& flight, TensorViews inputs, TensorViews outputs) try {
  Prepared& prepared = stage(flight, inputs, outputs);
  prepared.recording->replay();
  flight.lane.sendOut(outputs, places_);
  return prepared;
} catch (const Stopped&) {
  // Or the next run would answer for the kernels that did run.
  if (flight.order == 0) takeFault(flight);
  throw;
}

void Executor::anticipate(Prepared& prepared, TensorViews inputs, TensorViews outputs) {
  Shapes next = std::exchange(prepared.lastRun, prepared.inputShapes);
  if (next.empty() || next == prepared.inputShapes) return;
  for (size_t i = 0; i < next.size(); ++i) {
    for (size_t k = 0; k < next[i].size(); ++k) {
      if (next[i][k] > inputs[i].shape[k]) return;
      next[i][k] = 2 * inputs[i].shape[k] - next[i][k];
    }
  }
  Sizes sizes;
  try {
    sizes = sizesFor(std::move(next));
  } catch (const Error&) {
    return;  // The model has reached its longest
  }
  for (const auto& [name, room] : prepared.schedule->plan.symbols) {
    if (sizes.symbols.at(name) > room) return;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const TensorView& output = outputs[i];
    const auto precedes = [&](const TensorView& it) { return it.data + it.bytes() == output.data; };
    std::byte*& place = places_[inputs.size() + i];
    if (place == output.data && output.bytes() % codegen::bufferAlignment == 0 &&
        std::ranges::any_of(inputs, precedes)) {
      place += output.bytes();
    }
  }
  static_cast<Sizes&>(prepared) = std::move(sizes);
  prepared.resized = true;
  bind(prepared);
}

std::string Executor::takeFault(Flight& flight) const {
  const std::vector<codegen::Kernel>& kernels = graph_->model().kernels;
  const std::span words(reinterpret_cast<Fault*>(flight.faults.get()), kernels.size());
  const auto first = std::ranges::find_if(words, [](Fault word) { return word != Fault::None; });
  if (first == words.end()) return {};
  std::string fault = describe(*first, kernels[first - words.begin()]);
  std::ranges::fill(words, Fault::None);
  return fault;
}

void Executor::land(Flight& flight) {
  const uint64_t order = std::exchange(flight.order, 0);
  const uint64_t ticket = std::exchange(flight.ticket, 0);
  const bool renewedStates = spoilage_ != nullptr && order != 0;
  for (Flight& other : flights_) {
    if (renewedStates && other.order != 0 && other.order < order) land(other);  // It may spoil this
  }
  flight.lane.complete();
  std::string fault = takeFault(flight);
  if (renewedStates && *spoilage_) {
    fault = spoilage_->message;
  } else if (renewedStates && !fault.empty()) {
    spoilage_->blame(fault);
  }
  if (!fault.empty()) unreported_.emplace(ticket, std::move(fault));
}

void Executor::report(uint64_t ticket) {
  if (const auto fault = unreported_.extract(ticket)) invalidInput("{}", fault.mapped());
}

void Executor::run(TensorViews inputs, TensorViews outputs) {
  Flight& flight = flights_[0];
  for (Flight& other : flights_) {  // Those whose fault words or states this run shares
    if (other.order != 0 && (&other == &flight || spoilage_ != nullptr)) land(other);
  }
  Prepared& prepared = start(flight, inputs, outputs);
  if (graph_->lengthens() && !graph_->device().usesHostMemory())
    anticipate(prepared, inputs, outputs);
  flight.lane.complete();
  if (const std::string fault = takeFault(flight); !fault.empty()) invalidInput("{}", fault);
}

void Executor::enqueue(TensorViews inputs, TensorViews outputs, ForeignStream stream) {
  checkNotPageable(inputs, outputs);
  Flight& flight = flights_[0];
  const auto work = [&] { start(flight, inputs, outputs); };
  queue_->divert(stream, std::cref(work));
  if (flight.order == 0) flight.order = ++lastOrder_;
  if (graph_->device().usesHostMemory()) land(flight);
}

void Executor::submit(TensorViews inputs, TensorViews outputs, uint64_t ticket) {
  Flight& flight = idleFlight();
  start(flight, inputs, outputs);
  flight.ticket = ticket;
  flight.order = ++lastOrder_;
}

void Executor::wait(uint64_t ticket) {
  for (Flight& flight : flights_) {
    if (flight.ticket == ticket) land(flight);
  }
  report(ticket);
}

void Executor::drain() {
  for (Flight& flight : flights_) land(flight);
}

void Executor::finish() {
  drain();
  if (!unreported_.empty()) report(unreported_.begin()->first);
}

double Executor::time(TensorViews inputs, TensorViews outputs, int runs) {
  checkNotPageable(inputs, outputs);
  stage(flights_[0], inputs, outputs);
  const double seconds = queue_->time([&] {
    for (int run = 0; run < runs; ++run) start(flights_[0], inputs, outputs);
  });
  finish();
  return seconds;
}

std::vector<double> Executor::timeSteps(TensorViews inputs, TensorViews outputs) {
  // In the plan's order, so that each step finds the values that it meets in a real run.
  const Prepared& prepared = stage(flights_[0], inputs, outputs);
  const Schedule exact = exactSchedule(prepared);
  const Workbench bench = workbench(prepared, exact);
  std::vector<double> seconds;
  for (const Launch& launch : bench.launches) seconds.push_back(bench.time(launch));
  finish();
  return seconds;
}

}  // namespace smalti::internal::engine
