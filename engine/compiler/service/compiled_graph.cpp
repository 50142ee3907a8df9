#include "engine/compiler/service/compiled_graph.h"

#include <malloc.h>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/service/kernel_cost.h"
#include "engine/compiler/service/make_plan.h"
#include "engine/compiler/tuning/tune.h"

namespace smalti::internal::engine {
namespace {

auto hasLimits(const SymbolValues& limits) {
  return [&limits](const auto& bucket) { return bucket->limits == limits; };
}

/// Whether a plan for large sizes serves smaller ones: no buffer is then larger, nor newly empty.
bool onlyGrows(const FusedModel& model, const Exprs& symbols) {
  SymbolValues least;
  for (const Expr& symbol : symbols) least[symbol.name()] = symbol.bounds().low;
  const SymbolValues limits = roomFor(symbols, least);
  for (const codegen::Kernel& kernel : model.kernels) {
    for (const codegen::Buffer& buffer : kernel.buffers()) {
      if (buffer.elements.integer()) continue;
      const Bounds bounds = boundsWithin(buffer.elements, limits);
      if (bounds.low < 1 || bounds.high != evaluate(buffer.elements, limits)) return false;
    }
  }
  return true;
}

/// Gives each constant of `graph` the tensor of an equal one in `earlier`. The weight store knows
/// constants by their addresses, and each lowering folds its own.
void shareConstants(Graph& graph, const Graph& earlier) {
  std::multimap<std::pair<ElementType, std::vector<int64_t>>, Tensor> known;
  for (const Value& value : earlier.values) {
    if (const auto* it = std::get_if<Constant>(&value.definition))
      known.emplace(std::pair(it->tensor.type(), it->tensor.shape()), it->tensor);
  }
  for (Value& value : graph.values) {
    auto* constant = std::get_if<Constant>(&value.definition);
    if (!constant) continue;
    Tensor& own = constant->tensor;
    const auto [first, last] = known.equal_range({own.type(), own.shape()});
    if (std::any_of(first, last, [&](const auto& it) { return it.second.data() == own.data(); }))
      continue;
    const auto equal = std::find_if(first, last, [&](const auto& it) {
      return std::equal(own.data(), own.data() + own.bytes(), it.second.data());
    });
    if (equal != last) own = equal->second;
  }
}

void releaseConstants(Graph& graph) {
  for (Value& value : graph.values) {
    if (auto* constant = std::get_if<Constant>(&value.definition)) constant->tensor = {};
  }
}

// What keeps a stranger's inputs from taking unbounded time or memory: see Settings::mayCompile and
// Settings::mostRunBytes.

void admitCompilation(const Settings& settings) {
  if (settings.mayCompile && !settings.mayCompile())
    unsupported("these inputs need code that is not compiled yet, and compiling is refused");
}

double bytesAt(ElementType type, const Shape& shape, const SymbolValues& symbols) {
  double bytes = bytesOf(type);
  for (const int64_t size : evaluate(shape, symbols)) bytes *= static_cast<double>(size);
  return bytes;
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

/// Throws if the outputs at these sizes, and `arenaBytes`, are too large.
void admitRun(const Graph& graph, const SymbolValues& symbols, int64_t arenaBytes,
              int64_t mostBytes) {
  if (mostBytes == INT64_MAX) return;
  auto bytes = static_cast<double>(arenaBytes);
  for (const Port& output : graph.outputs)
    bytes += bytesAt(graph[output.value].type, graph[output.value].shape, symbols);
  admitBytes(bytes, mostBytes);
}

}  // namespace

CompiledGraph::CompiledGraph(Graph graph, std::shared_ptr<CompileService> service, GraphUse use)
    : service_(std::move(service)),
      settings_(service_->settings),
      traits_(std::move(use.traits)),
      steady_(std::move(use.steady)),
      tunes_(settings_.tune && !use.storesInPlace),
      storesInPlace_(use.storesInPlace),
      doublesFrom_(use.doublesFrom) {
  admitConstants(graph, settings_.mostRunBytes);
  admitCompilation(settings_);
  if (!symbolsOf(graph).empty()) source_ = graph;
  general_ = lower(std::move(graph), {});
  if (general_.model.regime.includesAllSizes()) source_ = {};
  symbols_ = symbolsOf(general_.model.graph);
  std::erase_if(steady_, [&](const Expr& it) { return std::ranges::count(symbols_, it) == 0; });
  traits_.lengthens = traits_.lengthens && onlyGrows(general_.model, symbols_);
  plansPerBucket_ = use.plansPerBucket && onlyGrows(general_.model, symbols_);
  if (!use.compilesAhead && !symbols_.empty()) return;

  auto buckets = mapped(allBuckets(symbols_, doublesFrom_),
                        [&](const SymbolValues& limits) { return write(limits); });
  if (buckets.empty() || tunes_ || !use.isAlone) {
    install(std::move(buckets));
    return;
  }
  // The device gets every form of the weights that it will ever need, so each original can go as
  // soon as it has been read, and the two are never whole side by side.
  install(std::move(buckets), [&] {
    source_ = {};
    releaseConstants(general_.model.graph);
    for (Lowering& other : others_) releaseConstants(other.model.graph);
  });
}

CompiledGraph::Lowering CompiledGraph::lower(Graph graph, const SymbolValues& limits) const {
  FusedModel model =
      lowerGraph(std::move(graph), device().target(), settings_.precision, settings_.wide, limits);
  Numbering numbering{.values = model.graph.values.size()};
  for (const auto* ports : {&model.graph.inputs, &model.graph.outputs}) {
    for (const Port& port : *ports) numbering.ports.push_back(port.value);
  }
  for (const codegen::Kernel& kernel : model.kernels)
    numbering.origins.push_back(originsOf(kernel));
  return {std::move(model), std::move(numbering)};
}

const CompiledGraph::Lowering& CompiledGraph::loweringFor(const SymbolValues& limits) const {
  const auto suits = [&](const Lowering& it) { return it.model.regime.includes(limits); };
  if (suits(general_)) return general_;
  auto found = std::ranges::find_if(others_, suits);
  if (found == others_.end()) {
    found = others_.insert(found, lower(source_, limits));
    shareConstants(found->model.graph, general_.model.graph);
  }
  const bool sharesPlans = traits_.lengthens || plansPerBucket_;
  return sharesPlans && !onlyGrows(found->model, symbols_) ? general_ : *found;
}

Bucket CompiledGraph::write(const SymbolValues& limits) const {
  return writeBucket(loweringFor(limits).model, device().target(), limits, settings_);
}

void CompiledGraph::install(std::vector<Bucket> buckets,
                            const std::function<void()>& release) const {
  std::vector<CompiledKernel*> kernels;
  for (Bucket& bucket : buckets) {
    for (CompiledKernel& kernel : bucket.kernels) kernels.push_back(&kernel);
  }
  service_->load(kernels);
  malloc_trim(0);  // What the compiler freed is in pieces too small for weights
  service_->weights.bind(kernels, release);
  for (Bucket& bucket : buckets) {
    auto installed = std::make_shared<const Bucket>(std::move(bucket));
    if (auto* replaced = buckets_.find(hasLimits(installed->limits))) {
      *replaced = installed;
    } else {
      buckets_.add(installed);
      ++service_->buckets;
    }
  }
}

SymbolValues CompiledGraph::plannedSizes(const SymbolValues& sizes) const {
  if (!traits_.lengthens) return plansPerBucket_ ? bucketOf(symbols_, sizes, doublesFrom_) : sizes;
  SymbolValues planned = roomFor(symbols_, sizes);
  for (const auto& [name, limit] : bucketOf(steady_, sizes)) planned[name] = limit;
  return planned;
}

std::shared_ptr<const Bucket> CompiledGraph::findOrCompile(const SymbolValues& planned) const {
  const SymbolValues limits = bucketOf(symbols_, planned, doublesFrom_);
  if (buckets_.find(hasLimits(limits)) == nullptr) {
    if (!storesInPlace_) admitRun(graph(), planned, 0, settings_.mostRunBytes);
    admitCompilation(settings_);
    install({write(limits)});
  }
  return *buckets_.find(hasLimits(limits));
}

std::shared_ptr<const Bucket> CompiledGraph::bucketFor(const SymbolValues& sizes) const {
  const std::scoped_lock lock(mutex_);
  return findOrCompile(plannedSizes(sizes));
}

std::shared_ptr<const Schedule> CompiledGraph::scheduleFor(const SymbolValues& sizes) const {
  const SymbolValues symbols = plannedSizes(sizes);
  const std::scoped_lock lock(mutex_);
  const auto matches = [&](const auto& schedule) { return schedule->plan.symbols == symbols; };
  if (const auto* known = schedules_.find(matches)) return *known;

  const std::shared_ptr<const Bucket> bucket = findOrCompile(symbols);
  Schedule schedule{.numbering = &loweringFor(bucket->limits).numbering,
                    .plan = makePlan(*bucket->model, device().target(), symbols, blocksOf(*bucket),
                                     settings_.streams),
                    .wantsTuning = tunes_ && !bucket->tuned};
  if (!storesInPlace_) admitRun(graph(), symbols, schedule.plan.arenaBytes, settings_.mostRunBytes);
  for (const CompiledKernel& kernel : bucket->kernels)
    schedule.kernels.emplace_back(bucket, &kernel);
  return schedules_.add(std::make_shared<const Schedule>(std::move(schedule)));
}

void CompiledGraph::tune(const Workbench& bench) const {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<const Bucket> current = findOrCompile(plannedSizes(bench.plan.symbols));
  if (current->tuned) return;  // By another thread
  Bucket tuned{current->model, current->limits, fastestKernels(bench, *current, *service_), true};
  // To share one weight with the bucket that it replaces would keep all of that one's.
  if (service_->buckets == 1) service_->weights.forget();
  install({std::move(tuned)});
  schedules_.clear();
}

}  // namespace smalti::internal::engine
