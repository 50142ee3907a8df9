#include "engine/runtime/executor/executor.h"

#include <algorithm>

#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {

Executor::Executor(std::shared_ptr<const GraphCode> code, Flights& flights, Reserve& arena,
                   bool stepByStep)
    : code_(std::move(code)),
      graph_(code_->graph()),
      flights_(flights),
      arena_(arena),
      stepByStep_(stepByStep),
      places_(graph_.inputs.size() + graph_.outputs.size() + 2) {}

bool Executor::recall(TensorViews inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].type != graph_[graph_.inputs[i].value].type) return false;
  }
  selected_ = prepared_.find([&](const Prepared& prepared) {
    return std::equal(
        inputs.begin(), inputs.end(), prepared.inputShapes.begin(),
        [](const TensorView& input, const auto& shape) { return input.hasShape(shape); });
  });
  if (selected_ != nullptr && selected_->schedule->isOutdated()) {
    flights_.queue().finish();  // Those that go may be running
    prepared_.removeIf([](const Prepared& it) { return it.schedule->isOutdated(); });
    selected_ = nullptr;
  }
  return selected_ != nullptr;
}

Executor::Sizes Executor::sizesFor(Shapes inputShapes) const {
  Sizes sizes{.inputShapes = std::move(inputShapes)};
  sizes.symbols = bindSymbols(graph_, sizes.inputShapes);
  for (const Port& output : graph_.outputs)
    sizes.outputShapes.push_back(evaluate(graph_[output.value].shape, sizes.symbols));
  return sizes;
}

void Executor::select(TensorViews inputs) {
  if (recall(inputs)) return;
  Prepared prepared{sizesFor(shapesOf(inputs))};
  prepared.schedule = code_->scheduleFor(prepared.symbols);
  selected_ = prepared_.find([&](const Prepared& it) { return it.schedule == prepared.schedule; });
  if (selected_ != nullptr) {  // It has room for these sizes
    static_cast<Sizes&>(*selected_) = std::move(prepared);
    selected_->resized = true;
    return;
  }
  const Fusion& fusion = *prepared.schedule->bucket->fusion;
  prepared.faults = &faults_.try_emplace(&fusion, flights_.device(), fusion.kernels).first->second;
  addresses_.resize(std::max(addresses_.size(), fusion.values));
  if (prepared_.size() == mostPrepared)
    flights_.queue().finish();  // The one that goes may be running
  selected_ = &prepared_.add(std::move(prepared));
}

Plan Executor::plan() const {
  Plan exact = selected_->schedule->plan;
  exact.symbols = selected_->symbols;
  return exact;
}

void Executor::bind() {
  Prepared& prepared = *selected_;
  if (prepared.bound == places_ && !prepared.resized && !prepared.schedule->wantsTuning) return;
  const Plan& plan = prepared.schedule->plan;
  const std::vector<KernelCode>& kernels = bucket().kernels;
  size_t port = 0;
  for (const ValueId value : bucket().fusion->ports) addresses_[value] = places_[port++];
  auto* faults = reinterpret_cast<codegen::Fault*>(places_[port]);
  for (const PlanBuffer& buffer : plan.buffers) {
    if (buffer.inArena) addresses_[buffer.value] = places_.back() + buffer.offset;
  }

  if (prepared.bound.empty()) {
    prepared.launches.clear();
    const bool hasRoom = plan.symbols != prepared.symbols;
    for (const Step& step : plan.steps) {
      const KernelCode& kernel = kernels[step.kernel];
      Launch& launch = prepared.launches.emplace_back(
          makeLaunch(kernel, step, plan.symbols, addresses_, faults + step.kernel));
      if (hasRoom) bindSizes(launch, kernel, prepared.symbols);
    }
    prepared.recording = flights_.queue().record(prepared.launches, stepByStep_);
  } else {
    prepared.bound.clear();  // So that a failure part of the way leads to a new recording
    for (int i = 0; i < std::ssize(plan.steps); ++i) {
      Launch& launch = prepared.launches[i];
      const int kernel = plan.steps[i].kernel;
      const bool resized = prepared.resized && bindSizes(launch, kernels[kernel], prepared.symbols);
      if (bindAddresses(launch, kernels[kernel], addresses_, faults + kernel) || resized)
        prepared.recording->rebind(i, launch);
    }
  }
  prepared.bound = places_;
  prepared.resized = false;
}

Workbench Executor::workbench() {
  return {flights_.device(),         plan(), flights_.queue(), addresses_, selected_->launches,
          selected_->faults->spare()};
}

void Executor::stage() {
  places_[places_.size() - 2] = reinterpret_cast<std::byte*>(flights_.watch(*selected_->faults));
  while (true) {
    places_.back() =
        arena_.atLeast(arenaBytes(), flights_.device(), MemoryKind::Device, flights_.queue());
    bind();
    if (!selected_->schedule->wantsTuning) return;

    code_->tune(workbench());
    flights_.queue().finish();
    prepared_.keepLatest();
    selected_->schedule = code_->scheduleFor(selected_->symbols);
    selected_->bound.clear();
  }
}

bool Executor::hasRoomFor(const Shapes& longer) const {
  SymbolValues symbols;
  for (size_t i = 0; i < longer.size(); ++i) {
    const Shape& declared = graph_[graph_.inputs[i].value].shape;
    for (size_t k = 0; k < declared.size(); ++k) {
      if (declared[k].op() == Op::Symbol) symbols[declared[k].name()] = longer[i][k];
    }
  }
  const auto isWithin = [&](const auto& room) { return symbols.at(room.first) <= room.second; };
  return std::ranges::all_of(selected_->schedule->plan.symbols, isWithin) &&
         allHold(graph_.requirements, symbols);
}

void Executor::anticipate(TensorViews inputs, TensorViews outputs) {
  Prepared& prepared = *selected_;
  Shapes next = std::exchange(prepared.lastRun, prepared.inputShapes);
  if (next.empty() || next == prepared.inputShapes) return;
  for (size_t i = 0; i < next.size(); ++i) {
    for (size_t k = 0; k < next[i].size(); ++k) {
      if (next[i][k] > inputs[i].shape[k]) return;
      next[i][k] = 2 * inputs[i].shape[k] - next[i][k];
    }
  }
  if (!hasRoomFor(next)) return;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const TensorView& output = outputs[i];
    const auto precedes = [&](const TensorView& it) { return it.data + it.bytes() == output.data; };
    std::byte*& place = places_[inputs.size() + i];
    if (place == output.data && suitsKernels(place + output.bytes()) &&
        std::ranges::any_of(inputs, precedes)) {
      place += output.bytes();
    }
  }
  static_cast<Sizes&>(prepared) = sizesFor(std::move(next));
  prepared.resized = true;
  bind();
}

std::vector<double> Executor::timeSteps() {
  // In the plan's order, so that each step finds the values that it meets in a real run.
  const Workbench bench = workbench();
  return mapped(bench.launches, [&](const Launch& launch) { return bench.time(launch); });
}

}  // namespace smalti::internal::engine
