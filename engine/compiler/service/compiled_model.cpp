#include "engine/compiler/service/compiled_model.h"

#include <algorithm>

#include "engine/compiler/service/pin_decode.h"

namespace smalti::internal::engine {
namespace {

bool isLimited(const Declaration& input) {
  return std::ranges::all_of(
      input.shape, [](const Expr& size) { return size.bounds().high < Bounds::unbounded; });
}

/// Those of the states' dimensions that do not grow.
Exprs steadySymbolsOf(const Graph& graph, const StateBindings& states) {
  Exprs symbols;
  for (const StateBinding& state : states) {
    const Shape& shape = graph[graph.inputs[state.input].value].shape;
    for (int k = 0; k < std::ssize(shape); ++k) {
      if (state.grows != k && !shape[k].integer() && std::ranges::count(symbols, shape[k]) == 0)
        symbols.push_back(shape[k]);
    }
  }
  return symbols;
}

}  // namespace

CompiledModel::CompiledModel(std::shared_ptr<const Device> device, Settings settings)
    : service_(std::make_shared<CompileService>(std::move(device), std::move(settings))),
      outline_{.device = service_->device,
               .stepByStep = service_->settings.stepByStep,
               .mostRunBytes = service_->settings.mostRunBytes} {}

CompiledModel::CompiledModel(Graph graph, std::shared_ptr<const Device> device, Settings settings)
    : CompiledModel(std::move(device), std::move(settings)) {
  outline_.inputs = declarationsOf(graph, graph.inputs);
  outline_.outputs = declarationsOf(graph, graph.outputs);
  general_ = compile(segmentOf(std::move(graph)), {.compilesAhead = true, .isAlone = true});
}

CompiledModel::CompiledModel(importers::OnnxModel model, const Specialisation& limits,
                             std::shared_ptr<const Device> device, Settings settings,
                             const StateNames& states, bool mayCompileAhead)
    : CompiledModel(std::move(device), std::move(settings)) {
  specialiser_.emplace(std::move(model), limits);
  Declarations& inputs = outline_.inputs = specialiser_->inputs();
  // The importer finds bounds of its own, such as a table's length; those ask for nothing.
  const bool isBounded = std::ranges::all_of(inputs, isLimited);
  std::optional<Graph> graph = specialiser_->generalGraph();
  outline_.outputs =
      graph ? declarationsOf(*graph, graph->outputs) : specialiser_->model().outputs();
  outline_.states =
      bindStates(states, graph ? declarationsOf(*graph, graph->inputs) : inputs, outline_.outputs);
  if (!specialiser_->script()->isOneGraph) {
    outline_.script = specialiser_->script();
    outline_.hostSteps = hostStepsOf(*outline_.script);
    return;
  }
  // A state must start at the sizes that its operators need, which an export may have left open.
  for (const StateBinding& state : outline_.states) {
    Shape& declared = inputs[state.input].shape;
    for (size_t k = 0; graph && k < declared.size(); ++k) {
      const Expr& needed = (*graph)[graph->inputs[state.input].value].shape[k];
      if (needed.integer()) declared[k] = needed;
    }
  }
  arrangeKvCaches();
  hasKvCaches_ |= graph && !isBounded && hasStartFromData(*graph, outline_.states);
  compilesAhead_ = mayCompileAhead && isBounded && !hasKvCaches_;
  if (hasKvCaches_ || !graph) return;
  if (!specialiser_->hasFreeDimensions()) specialiser_.reset();
  InPlace inPlace = appendInPlace(*graph, outline_.states, arithmetic());
  general_ = compile(segmentOf(std::move(*graph)),
                     {.compilesAhead = compilesAhead_, .isAlone = true}, std::move(inPlace));
}

Arithmetic CompiledModel::arithmetic() const {
  return {.mmaUnits = outline_.device->target().isGpu(),
          .precision = service_->settings.precision,
          .wide = service_->settings.wide};
}

void CompiledModel::arrangeKvCaches() {
  for (StateBinding& state : outline_.states) {
    if (!state.grows) continue;
    hasKvCaches_ = true;
    const auto growing = state.layout.begin() + *state.grows;
    std::rotate(state.layout.begin(), growing, growing + 1);
    // A matmul that is kept wide may be the attention that reads it.
    if (state.type == ElementType::Float32 && service_->settings.wide.whole.empty())
      state.type = arithmetic().operandType(state.type);
  }
}

std::shared_ptr<const Segment> CompiledModel::compile(Segment segment, GraphUse use,
                                                      InPlace inPlace) const {
  use.traits.renewals = std::move(inPlace.renewals);
  if (inPlace.placer) {
    use.traits.placer =
        std::make_shared<CompiledGraph>(std::move(*inPlace.placer), service_,
                                        GraphUse{.traits = {.lengthens = !use.compilesAhead},
                                                 .steady = use.steady,
                                                 .storesInPlace = true,
                                                 .compilesAhead = use.compilesAhead,
                                                 .plansPerBucket = true});
  }
  if (segment.givesOutputs || !segment.source.outputs.empty()) {
    Graph graph = outline_.script->isOneGraph ? std::exchange(segment.source, {}) : segment.source;
    segment.graph = std::make_shared<CompiledGraph>(std::move(graph), service_, std::move(use));
  }
  return std::make_shared<const Segment>(std::move(segment));
}

std::shared_ptr<const Segment> CompiledModel::segmentFor(int position, Operands& operands) const {
  SymbolValues symbols;
  if (general_ && general_->admits(operands, symbols)) return general_;
  if (general_ && !(specialiser_ && specialiser_->mayPin(operands)))
    refuseInputs(general_->graph->graph(), operands);

  Specialisation limits = specialiser_->limits();
  GraphUse use{.compilesAhead = compilesAhead_};
  Specialiser::Request request{.position = position, .limits = &limits};
  if (hasKvCaches_) {
    const std::vector<TensorView> inputs = operands.firstViews(outline_.inputs.size());
    use.traits.lengthens = pinDecode(limits, outline_.inputs, outline_.states, inputs);
  }
  InPlace inPlace;
  request.adapt = [&](Graph& graph) {
    inPlace = appendInPlace(graph, outline_.states, arithmetic());
    use.steady = steadySymbolsOf(graph, outline_.states);
  };
  // Any wait for the values is then over before other sessions can be waiting for the lock.
  for (const SlotId slot : specialiser_->script()->inputsByValue) operands.elementsOf(slot);

  const std::scoped_lock lock(mutex_);
  auto& [experience, entries] = sites_[position];
  const Site::Entry* known = entries.find([&](const Site::Entry& entry) {
    return entry.pins == limits.shapes && entry.segment->admits(operands, symbols);
  });
  if (known != nullptr) return known->segment;
  request.experience = &experience;
  Segment made = specialiser_->specialise(operands, request);
  SMALTI_CHECK(made.givesOutputs || made.next != position || !made.results.empty());
  made.yields = hasKvCaches_ && !use.traits.lengthens;
  std::shared_ptr<const Segment> segment =
      compile(std::move(made), std::move(use), std::move(inPlace));
  if (!outline_.script->isOneGraph)
    entries.removeIf([&](const Site::Entry& old) { return segment->supersedes(*old.segment); });
  return entries.add({std::move(limits.shapes), segment}).segment;
}

const Content& CompiledModel::constant(SlotId slot) const {
  const std::scoped_lock lock(mutex_);
  Content& content = constants_[slot];
  if (std::holds_alternative<std::monostate>(content)) content = constantOf(*outline_.script, slot);
  return content;
}

}  // namespace smalti::internal::engine
