#include "engine/compiler/service/compiled_model.h"

#include <algorithm>

#include "engine/compiler/passes/passes.h"
#include "engine/compiler/service/grow_in_place.h"
#include "engine/compiler/service/pin_step.h"
#include "engine/runtime/segments/segmented_model.h"
#include "engine/support/text.h"

namespace smalti::internal::engine {
namespace {

using importers::Declaration;
using importers::Specialisation;

constexpr size_t mostSpecialGraphs = 16;

bool isLimited(const Declaration& input) {
  return std::all_of(input.shape.begin(), input.shape.end(),
                     [](const Expr& size) { return size.bounds().high < Bounds::unbounded; });
}

std::string keyOf(const Specialisation& specialisation) {
  std::string key;
  for (const auto& [name, shape] : specialisation.shapes) {
    key += digestOf(
        {name, {reinterpret_cast<const char*>(shape.data()), std::span(shape).size_bytes()}});
  }
  for (const auto& [name, tensor] : specialisation.values) {
    const std::string_view elements(reinterpret_cast<const char*>(tensor.data()), tensor.bytes());
    key += digestOf({name, listOf(tensor.shape()), elements});
  }
  return key;
}

}  // namespace

CompiledModel::CompiledModel(importers::OnnxModel model, const Specialisation& limits,
                             std::shared_ptr<const Device> device, Settings settings,
                             const StateNames& states)
    : device_(std::move(device)),
      settings_(std::move(settings)),
      specialiser_(std::in_place, std::move(model), limits),
      generalKey_(keyOf(limits)),
      inputs_(specialiser_->inputs()),
      special_(mostSpecialGraphs) {
  if (auto script = specialiser_->script()) {
    outputs_ = specialiser_->model().outputs();
    states_ = bindStates(states, inputs_, outputs_);
    segmented_ = std::make_shared<SegmentedModel>(script, inputs_, outputs_, device_, settings_);
    return;
  }
  // The importer finds bounds of its own, such as a table's length; those ask for nothing.
  settings_.compileAhead = std::all_of(inputs_.begin(), inputs_.end(), isLimited);
  std::optional<Graph> graph = specialiser_->generalGraph();
  outputs_ = graph ? declarationsOf(*graph, graph->outputs) : specialiser_->model().outputs();
  states_ = bindStates(states, graph ? declarationsOf(*graph, graph->inputs) : inputs_, outputs_);
  // A state must start at the sizes that its operators need, which an export may have left open.
  for (const StateBinding& state : states_) {
    Shape& declared = inputs_[state.input].shape;
    for (size_t k = 0; graph && k < declared.size(); ++k) {
      const Expr& needed = (*graph)[graph->inputs[state.input].value].shape[k];
      if (needed.integer()) declared[k] = needed;
    }
  }
  if (arrangeCaches() || !graph) return;
  if (!specialiser_->hasFreeDimensions()) specialiser_.reset();
  general_ = std::make_shared<CompiledGraph>(std::move(*graph), device_, settings_);
}

bool CompiledModel::arrangeCaches() {
  const Arithmetic arithmetic{device_->target().isGpu(), settings_.precision};
  for (StateBinding& state : states_) {
    if (!state.grows) continue;
    const auto growing = state.layout.begin() + *state.grows;
    std::rotate(state.layout.begin(), growing, growing + 1);
    // A product that is kept wide may be the attention that reads it.
    if (state.type == ElementType::Float32 && settings_.wide.whole.empty())
      state.type = arithmetic.operandType(state.type);
    if (!weights_) weights_ = WeightStore::makeCommons();
    settings_.compileAhead = false;
  }
  return weights_ != nullptr;
}

std::shared_ptr<const CompiledGraph> CompiledModel::compiled(const Specialisation& specialisation,
                                                             bool isStep, bool padded) const {
  const std::string key = keyOf(specialisation) + (padded ? " padded" : "");
  if (general_ && key == generalKey_) return general_;
  const std::scoped_lock lock(mutex_);
  if (auto* known = special_.find([&](const auto& entry) { return entry.first == key; })) {
    return known->second;
  }
  Graph source = specialiser_->model().toGraph(specialisation);
  StateUse use{.lengthens = isStep, .padded = padded, .weights = weights_};
  if (weights_) use.appends = growInPlace(source, states_, padded);
  auto graph = std::make_shared<CompiledGraph>(std::move(source), device_, settings_, use);
  return special_.add({key, std::move(graph)}).second;
}

std::shared_ptr<const CompiledGraph> CompiledModel::graphFor(TensorViews inputs,
                                                             bool padded) const {
  if (!specialiser_) return general_;
  std::shared_ptr<const CompiledGraph> graph;
  specialiser_->specialise(inputs, *device_, [&](Specialisation specialisation) -> auto& {
    const bool isStep = pinStep(specialisation, inputs_, states_, inputs);
    graph = compiled(specialisation, isStep, padded);
    return graph->model().graph;
  });
  return graph;
}

}  // namespace smalti::internal::engine
