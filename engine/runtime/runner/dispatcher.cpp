#include "engine/runtime/runner/dispatcher.h"

#include <algorithm>

#include "engine/support/stop.h"
#include "ops/types/native_type.h"

namespace smalti::internal::engine {
namespace {

Datum datumOf(const Leftover& piece, const SymbolValues& symbols) {
  const Tensor tensor =
      piece.constant ? *piece.constant : Tensor(piece.type, evaluate(piece.shape, symbols));
  for (size_t i = 0; i < piece.elements.size(); ++i) {
    withNativeType(piece.type, [&]<class T>(T) {
      tensor.as<T>()[i] = convert<T>(evaluate(piece.elements[i], symbols));
    });
  }
  return {tensor};
}

std::vector<Datum> leftoversOf(const Segment& segment, const SymbolValues& symbols) {
  std::vector<Datum> leftovers;
  for (const Result& result : segment.results) {
    for (const Leftover& piece : result.pieces) {
      if (piece.output < 0) leftovers.push_back(datumOf(piece, symbols));
    }
  }
  return leftovers;
}

Shapes bindersOf(const Segment& segment, const SymbolValues& symbols) {
  Shapes binders;
  const Graph& graph = segment.graph->graph();
  for (size_t i = 0; i < segment.inputs.size(); ++i) {
    if (segment.inputs[i] == noSlot)
      binders.push_back(evaluate(graph[graph.inputs[i].value].shape, symbols));
  }
  return binders;
}

}  // namespace

Dispatcher::Dispatcher(const ModelCode& model, Flights& flights, Workspace& workspace, Slots& slots)
    : model_(model),
      outline_(model.outline()),
      flights_(flights),
      workspace_(workspace),
      slots_(slots),
      uses_(outline_.script->instructions.size()) {}

void Dispatcher::dropStale() {
  if (!hasStaleUses_) return;
  flights_.drain();
  for (std::list<Use>& uses : uses_)
    uses.remove_if([](const Use& it) { return it.segment.expired(); });
  hasStaleUses_ = false;
}

void Dispatcher::release() {
  for (std::list<Use>& uses : uses_) uses.clear();
  arena_ = {};
}

bool Dispatcher::viewOperands(const Segment& segment, const Case& held) {
  operands_.resize(segment.inputs.size());
  auto binder = held.binders.begin();
  for (size_t i = 0; i < operands_.size(); ++i) {
    const SlotId slot = segment.inputs[i];
    const std::optional<TensorView> view =
        slot == noSlot ? TensorView{ElementType::Bool, *binder++} : slots_.viewOf(slot);
    if (!view) return false;
    operands_[i].type = view->type;
    operands_[i].shape = view->shape;
  }
  return true;
}

/// The guard holds for values and shapes for which it has held before.
bool Dispatcher::recall(const Segment& segment, Use& use) {
  if (!segment.spellCase(slots_, numbers_)) return false;
  use.selected = use.cases.find([&](const Case& it) { return it.numbers == numbers_; });
  return use.selected != nullptr && (!segment.graph || (viewOperands(segment, *use.selected) &&
                                                        use.executor->recall(operands_)));
}

bool Dispatcher::tryGuard(const Segment& segment, Use& use) {
  SymbolValues symbols;
  if (!segment.admits(slots_, symbols)) return false;
  Case held;
  segment.spellCase(slots_, held.numbers);
  if (segment.graph) {
    held.binders = bindersOf(segment, symbols);
    if (!use.executor) use.executor.emplace(segment.graph, flights_, arena_, outline_.stepByStep);
    viewOperands(segment, held);
    use.executor->select(operands_);
  }
  held.leftovers = leftoversOf(segment, segment.graph ? use.executor->symbols() : symbols);
  use.cases.removeIf([&](const Case& it) { return it.numbers == held.numbers; });
  use.selected = &use.cases.add(std::move(held));
  return true;
}

Dispatcher::Match Dispatcher::match(int position) {
  std::list<Use>& uses = uses_[position];
  const auto find = [&](const auto& serves) -> Match {
    for (auto use = uses.begin(); use != uses.end(); ++use) {
      std::shared_ptr<const Segment> segment = use->segment.lock();
      if (!segment || !serves(*segment, *use)) continue;
      uses.splice(uses.begin(), uses, use);
      return {std::move(segment), &uses.front()};
    }
    return {};
  };
  Match found = find([&](const Segment& it, Use& use) { return recall(it, use); });
  if (found.use == nullptr)
    found = find([&](const Segment& it, Use& use) { return !it.yields && tryGuard(it, use); });
  if (found.use != nullptr) return found;

  // Nothing is to be compiled for bad data, nor the model kept waiting for a value.
  if (!outline_.script->isOneGraph) flights_.settle();
  const std::shared_ptr<const Segment> given = model_.segmentFor(position, slots_);
  const auto isGiven = [&](const Use& use) { return use.segment.lock() == given; };
  if (std::ranges::none_of(uses, isGiven)) uses.emplace_front().segment = given;
  hasStaleUses_ |= std::ranges::any_of(uses, [](const Use& use) { return use.segment.expired(); });
  found =
      find([&](const Segment& it, Use& use) { return &it == given.get() && tryGuard(it, use); });
  SMALTI_CHECK(found.use != nullptr);
  return found;
}

void Dispatcher::launch(const Match& found, const Observer& observe, bool launches) {
  const Segment& segment = *found.segment;
  Executor& executor = *found.use->executor;
  const std::span<std::byte*> places = executor.inputPlaces();
  Sequence held;
  for (size_t i = 0; i < places.size(); ++i) {
    const SlotId slot = segment.inputs[i];
    if (slot == noSlot)
      held.push_back(workspace_.allocate(ElementType::Bool, std::array<int64_t, 1>{0}));
    places[i] = slot == noSlot ? held.back().tensor.data() : slots_.placeOf(slot, held);
  }
  if (workspace_.isLimited()) workspace_.admit(static_cast<double>(executor.arenaBytes()));
  executor.stage();
  if (launches) executor.replay();
  if (!observe) return;

  flights_.settle();
  const bool onDevice = !outline_.device->usesHostMemory();
  const Graph& graph = segment.graph->graph();
  viewOperands(segment, *found.use->selected);
  std::vector<TensorView> inputs, outputs;
  for (size_t i = 0; i < places.size(); ++i)
    inputs.push_back({operands_[i].type, operands_[i].shape, places[i], onDevice});
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    outputs.push_back({graph[graph.outputs[i].value].type, executor.outputShapes()[i],
                       executor.outputPlaces()[i], onDevice});
  }
  observe(segment, executor, inputs, outputs);
}

void Dispatcher::launchPlacer(const Match& found, TensorViews inputs,
                              std::span<std::byte* const> outputs) {
  std::optional<Executor>& placer = found.use->placer;
  if (!placer)
    placer.emplace(found.segment->graph->traits().placer, flights_, arena_, outline_.stepByStep);
  placer->select(inputs);
  std::ranges::transform(inputs, placer->inputPlaces().begin(), &TensorView::data);
  std::ranges::copy(outputs, placer->outputPlaces().begin());
  placer->stage();
  const StopDeferral deferral;  // Half of its work would leave no state that the caller knows
  placer->replay();
}

int Dispatcher::runIntoSlots(const Match& found, const Observer& observe) {
  const Segment& segment = *found.segment;
  std::optional<Executor>& executor = found.use->executor;
  Sequence outputs;
  if (executor) {
    const Graph& graph = segment.graph->graph();
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      outputs.push_back(
          workspace_.allocate(graph[graph.outputs[i].value].type, executor->outputShapes()[i]));
      executor->outputPlaces()[i] = outputs.back().tensor.data();
    }
    launch(found, observe);
    flights_.pace();
  }
  auto leftover = found.use->selected->leftovers.begin();
  Contents contents;
  for (const Result& result : segment.results) {
    Sequence data;
    for (const Leftover& piece : result.pieces) {
      data.push_back(piece.output >= 0 ? outputs[piece.output] : *leftover++);
      data.back().provenance = piece.provenance;
    }
    contents.push_back(result.isSequence ? Content(std::move(data))
                       : data.empty()    ? Content(slots_.read(result.source))
                                         : Content(std::move(data[0])));
  }
  for (const SlotId slot : segment.consumed) slots_.write(slot, {});
  for (size_t k = 0; k < contents.size(); ++k)
    slots_.write(segment.results[k].slot, std::move(contents[k]));
  return segment.next;
}

}  // namespace smalti::internal::engine
