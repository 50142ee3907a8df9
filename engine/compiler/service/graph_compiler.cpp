#include "engine/compiler/service/graph_compiler.h"

#include <malloc.h>

#include <list>
#include <unordered_set>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/service/outline_kernel.h"
#include "engine/compiler/service/specialiser.h"
#include "engine/compiler/service/weight_packer.h"
#include "engine/compiler/tuning/tune.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/support/digest.h"

namespace smalti::internal::engine {
namespace {

/// Whether a plan for large sizes serves smaller ones: no buffer is then larger, nor newly empty.
bool onlyGrows(const Fusion& fusion, const Exprs& symbols) {
  SymbolValues least;
  for (const Expr& symbol : symbols) least[symbol.name()] = symbol.bounds().low;
  const SymbolValues limits = roomFor(symbols, least);
  for (const KernelOutline& kernel : fusion.kernels) {
    for (const KernelOutline::Buffer& buffer : kernel.buffers) {
      if (buffer.elements.integer()) continue;
      const Bounds bounds = boundsWithin(buffer.elements, limits);
      if (bounds.low < 1 || bounds.high != evaluate(buffer.elements, limits)) return false;
    }
  }
  return true;
}

/// Throws if a tensor that compiling `graph` may compute, from constants alone, is too large.
void admitConstants(const Graph& graph, int64_t mostBytes) {
  if (mostBytes == INT64_MAX) return;
  std::vector<bool> known;
  for (const Value& value : graph.values) {
    Shape shape = value.shape;
    if (is<Reduce>(value)) shape = joined({shape, extentsOf(innerAxesOf(value.definition))});
    known.push_back(
        !is<Input>(value) && std::ranges::all_of(shape, isStatic) &&
        std::ranges::all_of(operandsOf(value.definition), [&](ValueId id) { return known[id]; }));
    if (known.back() && !is<Constant>(value)) admitBytes(bytesAt(value.type, shape, {}), mostBytes);
  }
}

void noteVolumes(const Fusion& fusion, GraphRecord& record) {
  std::unordered_set<Expr> elements, operations, localBytes;
  const auto note = [](const Expr& count, auto& seen, Exprs& list) {
    if (!count.integer() && seen.insert(count).second) list.push_back(count);
  };
  for (const KernelOutline& kernel : fusion.kernels) {
    note(kernel.operations, operations, record.operations);
    note(kernel.localBytes, localBytes, record.localBytes);
    for (const KernelOutline::Buffer& it : kernel.buffers)
      note(it.elements, elements, record.elements);
  }
}

/// A graph is lowered for each regime, and written for each bucket.
class Compiler final : public GraphCompiler {
 public:
  Compiler(Graph graph, bool sharesPlans, std::shared_ptr<Loader> loader)
      : loader_(std::move(loader)),
        symbols_(symbolsOf(graph)),
        sharesPlans_(sharesPlans),
        source_(std::move(graph)) {}

  GraphRecord describe(GraphUse use) {
    const Lowering& lowering = general();
    const Graph& graph = lowering.model.graph;
    std::erase_if(use.steady,
                  [&](const Expr& it) { return std::ranges::count(symbols_, it) == 0; });
    sharesPlans_ = sharesPlans_ && onlyGrows(*lowering.fusion, symbols_);
    use.lengthens &= sharesPlans_;
    use.plansPerBucket &= sharesPlans_;
    GraphRecord record{declarationsOf(graph, graph.inputs), declarationsOf(graph, graph.outputs),
                       graph.requirements, std::move(use)};
    noteVolumes(*lowering.fusion, record);
    return record;
  }

  std::vector<Bucket> compile(std::span<const SymbolValues> limits, Occasion occasion) override {
    const std::scoped_lock lock(mutex_);
    return finish(mapped(limits, [&](const SymbolValues& it) { return write(it); }), occasion);
  }

  Bucket tune(const Workbench& bench, const SymbolValues& limits) override {
    const std::scoped_lock lock(mutex_);
    Draft draft = write(limits);
    draft.written.kernels = fastestKernels(bench, draft.written, draft.lowering->digests, *loader_);
    // To share one weight with the bucket that it replaces would keep all of that one's.
    if (loader_->buckets == 1) loader_->forgetWeights();
    Bucket bucket = std::move(finish({std::move(draft)}, Occasion::Usual)[0]);
    bucket.tuned = true;
    return bucket;
  }

 private:
  struct Lowering {
    FusedModel model;
    ConstantDigests digests;
    std::shared_ptr<const Fusion> fusion;
    std::string name;
  };
  struct Draft {
    const Lowering* lowering;
    WrittenBucket written;
  };

  const Lowering& lower(Graph graph, const SymbolValues& limits) {
    const Settings& settings = loader_->settings;
    Lowering made{
        lowerGraph(std::move(graph), loader_->target, settings.precision, settings.wide, limits)};
    made.digests = digestConstants(made.model.graph);
    made.fusion = std::make_shared<const Fusion>(outlineOf(made.model));
    made.name = "fusion " + digestOf({encode(*made.fusion)});
    shareConstants(made);
    if (made.model.regime.includesAllSizes()) source_ = {};
    return lowerings_.emplace_back(std::move(made));
  }

  /// Each lowering folds constants of its own, of which one copy is enough.
  void shareConstants(Lowering& lowering) {
    for (size_t id = 0; id < lowering.digests.size(); ++id) {
      auto* constant = std::get_if<Constant>(&lowering.model.graph.values[id].definition);
      if (constant == nullptr) continue;
      Tensor& own = constant->tensor;
      const Tensor& first = constants_.emplace(lowering.digests[id], own).first->second;
      if (first.type() == own.type() && first.shape() == own.shape()) own = first;
    }
  }

  /// It is right at every size.
  const Lowering& general() {
    if (general_ == nullptr) general_ = &lower(symbols_.empty() ? std::move(source_) : source_, {});
    return *general_;
  }

  const Lowering& loweringFor(const SymbolValues& limits) {
    if (symbols_.empty()) return general();
    const auto suits = [&](const Lowering& it) { return it.model.regime.includes(limits); };
    const auto found = std::ranges::find_if(lowerings_, suits);
    const Lowering& own = found != lowerings_.end() ? *found : lower(source_, limits);
    const bool serves = !sharesPlans_ || &own == general_ || own.model.regime.includesAllSizes() ||
                        onlyGrows(*own.fusion, symbols_);
    return serves ? own : general();
  }

  Draft write(const SymbolValues& limits) {
    const Lowering& lowering = loweringFor(limits);
    return {&lowering, writeBucket(lowering.model, loader_->target, limits, loader_->settings)};
  }

  /// Compiles the programs and places the weights.
  std::vector<Bucket> finish(std::vector<Draft> drafts, Occasion occasion) {
    WeightPacker packer(loader_->target.isGpu() ? nullptr : &repeats_);
    std::vector<CompiledKernel*> written;
    for (Draft& draft : drafts) {
      const size_t first = written.size();
      for (CompiledKernel& kernel : draft.written.kernels) written.push_back(&kernel);
      packer.name(std::span(written).subspan(first), draft.lowering->digests);
    }
    loadPrograms(
        *loader_, written,
        {.isQuiet = occasion == Occasion::Background, .mayBeSlow = occasion == Occasion::StandIn});

    std::vector<Bucket> buckets;
    std::vector<KernelCode*> kernels;
    for (auto& [lowering, draft] : drafts) {
      Bucket& bucket = buckets.emplace_back(Bucket{draft.limits, lowering->name, lowering->fusion});
      for (KernelCode& kernel : draft.kernels) bucket.kernels.push_back(std::move(kernel));
      for (KernelCode& kernel : bucket.kernels) kernels.push_back(&kernel);
    }
    drafts.clear();
    if (occasion == Occasion::Last) {
      source_ = {};
      lowerings_.clear();
      constants_.clear();
    }
    // What the compiler freed is in pieces too small for weights.
    if (!std::exchange(hasTrimmed_, true)) malloc_trim(0);
    loader_->placeWeights(kernels, &packer);
    return buckets;
  }

  const std::shared_ptr<Loader> loader_;
  const Exprs symbols_;
  /// Whether a plan for large sizes must serve smaller ones.
  bool sharesPlans_;

  ForkSafeMutex mutex_;
  Graph source_;  ///< Empty once there can be no other regime
  std::list<Lowering> lowerings_;
  const Lowering* general_ = nullptr;
  std::unordered_map<std::string, Tensor> constants_;  ///< By digest
  WeightPacker::Repeats repeats_;
  bool hasTrimmed_ = false;
};

std::shared_ptr<Compiler> compilerFor(Graph graph, const GraphUse& use,
                                      std::shared_ptr<Loader> loader) {
  admitConstants(graph, loader->settings.mostRunBytes);
  return std::make_shared<Compiler>(std::move(graph), use.lengthens || use.plansPerBucket,
                                    std::move(loader));
}

}  // namespace

LoweredGraph lowerForLoading(Graph graph, GraphUse use, std::shared_ptr<Loader> loader) {
  const Settings& settings = loader->settings;
  const auto compiler = compilerFor(std::move(graph), use, std::move(loader));
  admitCompilation(settings);
  return {compiler->describe(std::move(use)), compiler};
}

std::shared_ptr<GraphCompiler> compilerOf(Graph graph, const GraphRecord& record,
                                          std::shared_ptr<Loader> loader) {
  SMALTI_CHECK(encode(declarationsOf(graph, graph.inputs)) == encode(record.inputs) &&
               encode(declarationsOf(graph, graph.outputs)) == encode(record.outputs));
  return compilerFor(std::move(graph), record.use, std::move(loader));
}

std::shared_ptr<const LoadedGraph> loadGraph(Graph graph, GraphUse use,
                                             const std::shared_ptr<Loader>& loader) {
  const LoweredGraph lowered = lowerForLoading(std::move(graph), std::move(use), loader);
  return std::make_shared<LoadedGraph>(
      lowered.record,
      LoadedGraph::Origin{.compiler = [it = lowered.compiler] { return it; }, .isNew = true},
      loader);
}

}  // namespace smalti::internal::engine
