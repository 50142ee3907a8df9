#include "engine/runtime/state/state_keeper.h"

#include <algorithm>
#include <numeric>

#include "engine/support/text.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

/// A KV cache starts with room for this many positions.
constexpr int64_t firstCapacity = 256;

bool mayBePlaced(Renewal renewal) {
  return renewal == Renewal::AppendedOrPlaced || renewal == Renewal::Placed;
}

bool admits(const Expr& size, int64_t given) { return size.integer().value_or(given) == given; }

/// The size that a tensor gives to the dimension `name`, if it has one.
std::optional<int64_t> sizeIn(const importers::Declaration& declared,
                              std::span<const int64_t> shape, const Expr& name) {
  const size_t k = std::ranges::find(declared.shape, name) - declared.shape.begin();
  return k < std::min(declared.shape.size(), shape.size()) ? std::optional(shape[k]) : std::nullopt;
}

void checkAgreement(const importers::Declaration& state, std::span<const int64_t> shape,
                    const Declarations& ordinary, TensorViews inputs) {
  for (size_t k = 0; k < shape.size(); ++k) {
    for (size_t i = 0; i < inputs.size() && !state.shape[k].integer(); ++i) {
      const int64_t size = sizeIn(ordinary[i], inputs[i].shape, state.shape[k]).value_or(shape[k]);
      if (size == shape[k]) continue;
      invalidInput("{} is {} in input \"{}\", and {} in state \"{}\" until that is reset",
                   toString(state.shape[k]), size, ordinary[i].name, shape[k], state.name);
    }
  }
}

}  // namespace

StateKeeper::StateKeeper(const ModelOutline& model)
    : model_(model),
      device_(*model.device),
      bindings_(model.states),
      ordinary_(withoutStates(model.inputs, bindings_, &StateBinding::input)),
      byOutput_(bindings_.size()),
      held_(bindings_.size()) {
  std::iota(byOutput_.begin(), byOutput_.end(), 0);
  std::ranges::sort(byOutput_, {}, [&](size_t which) { return bindings_[which].output; });
}

void StateKeeper::reset() {
  for (Held& held : held_) held.started = false;
  forgetSpoilage();
}

void StateKeeper::release() {
  for (Held& held : held_) {
    held.spare = {};
    if (!held.started) held.current = {};
  }
  gaps_.clear();
  handed_.clear();
}

void StateKeeper::forgetSpoilage() {
  spoilage_ = {};
  for (Held& held : held_) held.mended = false;
}

Tensor StateKeeper::read(size_t which) const {
  const StateBinding& binding = bindings_[which];
  const Held& held = held_[which];
  if (!held.mended) spoilage_.check();
  const ElementType declared = model_.inputs[binding.input].type;
  if (!held.started) return {declared, firstShape(which, {})};
  const Tensor stored(binding.type, inLayout(held.shape, binding));
  device_.copy(stored.data(), held.current.memory.get(), stored.bytes());
  const Exprs axes = axesOf({held.shape.begin(), held.shape.end()});
  return tabulate(declared, axes, load(0, binding.type, inLayout(axes, binding)),
                  [&](int) -> const Tensor& { return stored; });
}

void StateKeeper::write(size_t which, const TensorView& value) {
  const StateBinding& binding = bindings_[which];
  const importers::Declaration& declared = model_.inputs[binding.input];
  if (value.type != declared.type || !std::ranges::equal(declared.shape, value.shape, admits)) {
    invalidInput("state \"{}\" is {}{}, and {}{} is given", declared.name, nameOf(declared.type),
                 toString(declared.shape), nameOf(value.type), listOf(value.shape));
  }
  const Tensor given(value.type, {value.shape.begin(), value.shape.end()});
  device_.copy(given.data(), value.data, given.bytes());
  const Exprs axes = axesOf({value.shape.begin(), value.shape.end()});
  const Tensor stored = tabulate(binding.type, inLayout(axes, binding), load(0, value.type, axes),
                                 [&](int) -> const Tensor& { return given; });
  Held& held = held_[which];
  device_.copy(reserve(held.current, stored.bytes()), stored.data(), stored.bytes());
  held.shape = given.shape();
  held.started = true;
  held.mended = static_cast<bool>(spoilage_);
  if (std::ranges::all_of(held_, &Held::mended)) forgetSpoilage();
}

std::optional<int64_t> StateKeeper::sizeNamed(const Expr& name, TensorViews ordinaryInputs) const {
  for (size_t i = 0; i < ordinaryInputs.size(); ++i) {
    if (const auto size = sizeIn(ordinary_[i], ordinaryInputs[i].shape, name)) return size;
  }
  for (size_t which = 0; which < held_.size(); ++which) {
    const auto size = sizeIn(model_.inputs[bindings_[which].input], held_[which].shape, name);
    if (size && held_[which].started) return size;
  }
  return std::nullopt;
}

std::vector<int64_t> StateKeeper::firstShape(size_t which, TensorViews ordinaryInputs) const {
  const bool hasBatch = !ordinaryInputs.empty() && !ordinaryInputs[0].shape.empty();
  const int64_t batch = hasBatch ? ordinaryInputs[0].shape[0] : 1;
  std::vector<int64_t> shape;
  for (const Expr& size : model_.inputs[bindings_[which].input].shape) {
    const int64_t otherwise = bindings_[which].grows == std::ssize(shape) ? 0 : batch;
    shape.push_back(size.integer() ? *size.integer()
                                   : sizeNamed(size, ordinaryInputs).value_or(otherwise));
  }
  return shape;
}

std::byte* StateKeeper::reserve(Room& room, int64_t bytes, int64_t kept, MemoryKind kind) const {
  if (!room.memory || bytes > room.bytes) {
    const Memory larger = device_.allocate(std::max(bytes, memoryAlignment), kind);
    device_.copy(larger.get(), room.memory.get(), kept);
    room = {larger, bytes};
  }
  return room.memory.get();
}

std::byte* StateKeeper::grow(Room& room, Queue& queue, int64_t needed, int64_t least, int64_t kept,
                             MemoryKind kind) const {
  if (room.memory && needed <= room.bytes) return room.memory.get();
  if (room.memory) queue.finish();
  return reserve(room, std::max({needed, least, room.bytes * 2}), kept, kind);
}

TensorView StateKeeper::viewOf(ElementType type, std::span<const int64_t> shape,
                               std::byte* data) const {
  return {type, shape, data, !device_.usesHostMemory()};
}

void StateKeeper::addInputs(std::vector<TensorView>& inputs) {
  for (size_t which = 0; which < held_.size(); ++which) {
    Held& held = held_[which];
    if (held.started) {
      checkAgreement(model_.inputs[bindings_[which].input], held.shape, ordinary_, inputs);
      continue;
    }
    const Tensor zeros(bindings_[which].type, firstShape(which, inputs));
    device_.copy(reserve(held.current, zeros.bytes()), zeros.data(), zeros.bytes());
    held.shape = zeros.shape();
  }
  for (size_t which = 0; which < held_.size(); ++which) {
    const Held& held = held_[which];
    inputs.insert(inputs.begin() + bindings_[which].input,
                  viewOf(bindings_[which].type, held.shape, held.current.memory.get()));
  }
}

void StateKeeper::addOutputs(const Shapes& shapes, const GraphCode* writer, Queue& queue,
                             std::vector<TensorView>& inputs, std::vector<TensorView>& outputs) {
  const std::vector<Renewal> none;
  const std::vector<Renewal>& renewals = writer != nullptr ? writer->traits().renewals : none;
  for (const size_t which : byOutput_) {
    const StateBinding& binding = bindings_[which];
    Held& held = held_[which];
    TensorView output = viewOf(binding.type, shapes[binding.output], nullptr);
    held.nextShape.resize(output.shape.size());
    if (output.shape.size() != binding.layout.size()) {
      invalidInput("state \"{}\" would change from {} to {}", model_.inputs[binding.input].name,
                   listOf(held.shape), listOf(output.shape));
    }
    for (size_t k = 0; k < output.shape.size(); ++k)
      held.nextShape[binding.layout[k]] = output.shape[k];
    held.renewal = renewals.empty() ? Renewal::Whole : renewals[which];
    if (held.renewal == Renewal::Whole) {
      output.data = grow(held.spare, queue, output.bytes());
    } else if (held.renewal == Renewal::Placed) {
      held.nextShape = held.shape;
    } else {
      TensorView& past = inputs[binding.input];
      const int64_t positionBytes = viewOf(binding.type, output.shape.subspan(1), nullptr).bytes();
      past.data = grow(held.current, queue, past.bytes() + output.bytes(),
                       firstCapacity * positionBytes, past.bytes());
      output.data = past.data + past.bytes();
      held.nextShape[*binding.grows] += held.shape[*binding.grows];
    }
    const importers::Declaration& declared = model_.inputs[binding.input];
    if (!isLeftOut(which) && !std::ranges::equal(declared.shape, held.nextShape, admits)) {
      invalidInput("state \"{}\" is {}, and would become {}", declared.name,
                   toString(declared.shape), listOf(held.nextShape));
    }
    outputs.insert(outputs.begin() + binding.output, output);
  }
  gapViews_.clear();
  placerInputs_.clear();
  placerOutputs_.clear();
  if (writer != nullptr && writer->traits().placer)
    addPlacerPorts(shapes, writer->graph(), queue, outputs);
}

void StateKeeper::addPlacerPorts(const Shapes& shapes, const Graph& graph, Queue& queue,
                                 std::vector<TensorView>& outputs) {
  const size_t placed = std::ranges::count_if(held_, mayBePlaced, &Held::renewal);
  const size_t starts = (shapes.size() - outputs.size() - placed) / 2;
  gaps_.resize(std::max(gaps_.size(), starts));
  handed_.resize(std::max(handed_.size(), starts + placed));
  const auto add = [&](Extra& extra, MemoryKind kind) {
    extra.shape = shapes[outputs.size()];
    TensorView view = viewOf(graph[graph.outputs[outputs.size()].value].type, extra.shape, nullptr);
    view.data = grow(extra.room, queue, view.bytes(), 0, 0, kind);
    return outputs.emplace_back(view);
  };
  for (size_t i = 0; i < starts; ++i) gapViews_.push_back(add(gaps_[i], MemoryKind::Pinned));
  auto next = handed_.begin();
  for (size_t i = 0; i < starts; ++i) placerInputs_.push_back(add(*next++, MemoryKind::Device));
  for (size_t which = 0; which < held_.size(); ++which) {
    const Held& held = held_[which];
    if (!mayBePlaced(held.renewal)) continue;
    placerInputs_.push_back(add(*next++, MemoryKind::Device));
    placerInputs_.push_back(viewOf(bindings_[which].type, held.shape, nullptr));
    placerOutputs_.push_back(held.current.memory.get());
  }
}

bool StateKeeper::needsPlacer(bool runHasEnded) const {
  return std::ranges::any_of(gapViews_, [&](const TensorView& gaps) {
    const auto isSet = [](std::byte it) { return it != std::byte{0}; };
    return !runHasEnded || std::any_of(gaps.data, gaps.data + gaps.bytes(), isSet);
  });
}

bool StateKeeper::isLeftOut(size_t which) const {
  const Held& held = held_[which];
  if (held.shape.empty() || held.nextShape.empty() || held.shape[0] == 0 || held.nextShape[0] > 0)
    return false;
  const Expr& batch = model_.inputs[bindings_[which].input].shape[0];
  return std::ranges::any_of(ordinary_, [&](const importers::Declaration& input) {
    return !input.shape.empty() && input.shape[0] == batch;
  });
}

void StateKeeper::advance() {
  for (size_t which = 0; which < held_.size(); ++which) {
    if (isLeftOut(which)) continue;
    Held& held = held_[which];
    if (held.renewal == Renewal::Whole) std::swap(held.current, held.spare);
    held.shape = held.nextShape;
    held.started = true;
  }
}

}  // namespace smalti::internal::engine
