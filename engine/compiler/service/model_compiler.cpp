#include "engine/compiler/service/model_compiler.h"

#include <algorithm>

#include "engine/compiler/paging/append_in_place.h"
#include "engine/compiler/passes/analysis/prove_rows.h"
#include "engine/compiler/service/graph_compiler.h"
#include "engine/compiler/service/make_loader.h"
#include "engine/runtime/loading/declared_sizes.h"
#include "engine/runtime/loading/encoding.h"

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

/// Lowers the segment's graph, and any placer. A script's segment keeps its source.
TracedSegment lowerSegment(Segment segment, bool isWhole, GraphUse use, InPlace inPlace,
                           const std::shared_ptr<Loader>& loader) {
  TracedSegment traced;
  auto& [record, compilers] = traced;
  if (inPlace.placer) {
    auto [placer, compiler] = lowerForLoading(std::move(*inPlace.placer),
                                              {.lengthens = !use.compilesAhead,
                                               .steady = use.steady,
                                               .storesInPlace = true,
                                               .compilesAhead = use.compilesAhead,
                                               .plansPerBucket = true},
                                              loader);
    record.placer = std::move(placer);
    compilers.placer = std::move(compiler);
  }
  if (segment.givesOutputs || !segment.source.outputs.empty()) {
    use.renewals = std::move(inPlace.renewals);
    auto [graph, compiler] = lowerForLoading(
        isWhole ? std::exchange(segment.source, {}) : segment.source, std::move(use), loader);
    record.graph = std::move(graph);
    compilers.graph = std::move(compiler);
  }
  record.segment = std::move(segment);
  return traced;
}

class Compiler final : public ModelCompiler {
 public:
  /// `record` is what `describe` gave, if that has been called in any process.
  Compiler(importers::OnnxModel model, const Specialisation& limits, std::shared_ptr<Loader> loader,
           ModelRecord record = {})
      : specialiser_(std::move(model), limits),
        loader_(std::move(loader)),
        record_(std::move(record)) {}

  /// With the graph of the general segment, if there is one.
  std::pair<ModelRecord, std::optional<Graph>> describe(const StateNames& states) {
    Declarations& inputs = record_.inputs = specialiser_.inputs();
    std::optional<Graph> graph = specialiser_.generalGraph();
    record_.outputs =
        graph ? declarationsOf(*graph, graph->outputs) : specialiser_.model().outputs();
    record_.states =
        bindStates(states, graph ? declarationsOf(*graph, graph->inputs) : inputs, record_.outputs);
    record_.limits = specialiser_.limits().shapes;
    record_.inputsByValue = specialiser_.script()->inputsByValue;
    if (!isWhole()) {
      record_.script = encode(*specialiser_.script());
      return {record_, std::nullopt};
    }
    // A state must start at the sizes that its operators need, which an export may have left open.
    for (const StateBinding& state : record_.states) {
      Shape& declared = inputs[state.input].shape;
      for (size_t k = 0; graph && k < declared.size(); ++k) {
        const Expr& needed = (*graph)[graph->inputs[state.input].value].shape[k];
        if (needed.integer()) declared[k] = needed;
      }
    }
    arrangeKvCaches();
    record_.hasKvCaches |= graph && !isBounded() && hasStartFromData(*graph, record_.states);
    if (record_.hasKvCaches) graph.reset();
    record_.isClosed = graph && !hasFreeDimensions(specialiser_.inputs());
    return {record_, std::move(graph)};
  }

  TracedSegment lowerGeneral(Graph graph) const {
    InPlace inPlace = appendInPlace(graph, record_.states, arithmetic());
    TracedSegment traced = lowerSegment(segmentOf(std::move(graph)), true,
                                        {.compilesAhead = compilesAhead(), .isAlone = true},
                                        std::move(inPlace), loader_);
    traced.record.traced = record_.limits;
    return traced;
  }

  TracedSegment specialise(int position, Operands& operands, const ShapeLimits& pins,
                           bool decodes) override {
    const Specialisation limits{pins, specialiser_.limits().values};
    GraphUse use{.lengthens = decodes, .compilesAhead = compilesAhead()};
    InPlace inPlace;
    const auto adapt = [&](Graph& graph) {
      inPlace = appendInPlace(graph, record_.states, arithmetic());
      use.steady = steadySymbolsOf(graph, record_.states);
    };
    ShapeLimits shapes;
    Segment made = specialiser_.specialise(
        operands, {position, &experience_[position], &limits, adapt, &shapes});
    SMALTI_CHECK(made.givesOutputs || made.next != position || !made.results.empty());
    made.yields = record_.hasKvCaches && !decodes;
    TracedSegment traced =
        lowerSegment(std::move(made), isWhole(), std::move(use), std::move(inPlace), loader_);
    traced.record.pins = pins;
    traced.record.traced = std::move(shapes);
    return traced;
  }

  SegmentCompilers retrace(int position, const SegmentRecord& record) const override {
    Graph graph = specialiser_.retrace(position, record.segment, record.traced);
    InPlace inPlace = isWhole() ? appendInPlace(graph, record_.states, arithmetic()) : InPlace();
    return {
        compilerOf(std::move(graph), *record.graph, loader_),
        inPlace.placer ? compilerOf(std::move(*inPlace.placer), *record.placer, loader_) : nullptr};
  }

  Datum constant(SlotId slot) const override { return constantOf(*specialiser_.script(), slot); }
  bool provesRowsIndependent() const override {
    std::optional<Graph> graph = specialiser_.generalGraph();
    return graph && proveRowsIndependent(std::move(*graph));
  }

 private:
  bool isWhole() const { return specialiser_.script()->isOneGraph; }
  /// The importer finds bounds of its own, such as a table's length; those ask for nothing.
  bool isBounded() const { return std::ranges::all_of(specialiser_.inputs(), isLimited); }
  bool compilesAhead() const { return isWhole() && isBounded() && !record_.hasKvCaches; }

  Arithmetic arithmetic() const {
    return {.mmaUnits = loader_->target.isGpu(),
            .precision = loader_->settings.precision,
            .wide = loader_->settings.wide};
  }

  /// Decides how the states that grow are stored.
  void arrangeKvCaches() {
    for (StateBinding& state : record_.states) {
      if (!state.grows) continue;
      record_.hasKvCaches = true;
      const auto growing = state.layout.begin() + *state.grows;
      std::rotate(state.layout.begin(), growing, growing + 1);
      // A matmul that is kept wide may be the attention that reads it.
      if (state.type == ElementType::Float32 && loader_->settings.wide.whole.empty())
        state.type = arithmetic().operandType(state.type);
    }
  }

  const Specialiser specialiser_;
  const std::shared_ptr<Loader> loader_;
  ModelRecord record_;
  std::map<int, Experience> experience_;  ///< By the position in the script
};

}  // namespace

std::shared_ptr<const LoadedModel> loadModel(importers::OnnxModel model,
                                             const Specialisation& limits,
                                             std::shared_ptr<const Device> device,
                                             Settings settings, const StateNames& states,
                                             bool mayCompileAhead) {
  const auto loader = makeLoader(std::move(device), std::move(settings), model.digest);
  LoadedModel::Origin origin{.key = loader->modelKeyOf(model.digest, encode(limits, states)),
                             .libraryStep = libraryStep};
  ModelRecord record;
  if (const auto stored = loader->findRecord(origin.key)) {
    record = decode<ModelRecord>(stored->text());
    origin.compiler = [model = std::exchange(model, {}), limits, loader, record] {
      if (model.hasCustomOperators())
        unsupported(
            "one of the model's operators was registered after it was loaded; load it again");
      return std::make_shared<Compiler>(model, limits, loader, record);
    };
  } else {
    auto compiler = std::make_shared<Compiler>(std::exchange(model, {}), limits, loader);
    std::optional<Graph> graph;
    std::tie(record, graph) = compiler->describe(states);
    if (graph) {
      auto [general, compilers] = compiler->lowerGeneral(std::move(*graph));
      record.general = std::move(general);
      origin.general = std::move(compilers);
    }
    origin.compiler = [compiler = std::move(compiler)] { return compiler; };
    if (!origin.key.empty()) loader->keepRecord(origin.key, encode(record));
  }
  return std::make_shared<LoadedModel>(std::move(record), std::move(origin), loader,
                                       mayCompileAhead);
}

std::shared_ptr<const LoadedModel> loadModel(Graph graph, std::shared_ptr<const Device> device,
                                             Settings settings) {
  const auto loader = makeLoader(std::move(device), std::move(settings));
  ModelRecord record{.inputs = declarationsOf(graph, graph.inputs),
                     .outputs = declarationsOf(graph, graph.outputs),
                     .isClosed = true};
  auto [general, compilers] = lowerSegment(segmentOf(std::move(graph)), true,
                                           {.compilesAhead = true, .isAlone = true}, {}, loader);
  record.general = std::move(general);
  return std::make_shared<LoadedModel>(
      std::move(record), LoadedModel::Origin{.general = std::move(compilers)}, loader);
}

}  // namespace smalti::internal::engine
