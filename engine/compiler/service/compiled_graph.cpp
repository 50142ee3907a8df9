#include "engine/compiler/service/compiled_graph.h"

#include <malloc.h>

#include "engine/compiler/service/admission.h"
#include "engine/runtime/plan/buckets.h"
#include "engine/runtime/plan/make_plan.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

constexpr size_t mostSchedules = 64;
constexpr int mostStreams = 16;

auto hasLimits(const SymbolValues& limits) {
  return [&limits](const auto& bucket) { return bucket->limits == limits; };
}

/// Whether a plan for large sizes serves smaller ones: no buffer is then larger, nor newly empty.
bool onlyGrows(const FusedModel& model, const Exprs& symbols) {
  SymbolValues least;
  for (const Expr& symbol : symbols) least[symbol.name()] = symbol.bounds().low;
  const SymbolValues limits = roomFor(symbols, least);
  for (const codegen::Kernel& kernel : model.kernels) {
    for (const codegen::Buffer& buffer : kernel.buffers) {
      if (buffer.elements.integer()) continue;
      const Bounds bounds = boundsWithin(buffer.elements, limits);
      if (bounds.low < 1 || bounds.high != evaluate(buffer.elements, limits)) return false;
    }
  }
  return true;
}

}  // namespace

void checkSettings(const Settings& settings, const codegen::Target& target) {
  const bool hasIt =
      settings.precision == ElementType::Float32 || target.isGpu() ||
      (settings.precision == ElementType::BFloat16 && target.bfloatDots != codegen::DotUnit::None);
  if (!hasIt) {
    unsupported("precision {} needs a GPU{}; this CPU computes in the model's own types",
                nameOf(settings.precision),
                settings.precision == ElementType::BFloat16
                    ? ", or a CPU with AMX or other bfloat16 instructions"
                    : "");
  }
  if (settings.streams < 1 || settings.streams > mostStreams) {
    invalidInput("{} streams: the number must be from 1 to {}", settings.streams, mostStreams);
  }
}

CompiledGraph::CompiledGraph(Graph graph, std::shared_ptr<const Device> device, Settings settings,
                             StateUse use)
    : device_(std::move(device)),
      settings_(std::move(settings)),
      use_(std::move(use)),
      loader_(*device_, settings_),
      weights_(*device_, settings_.archive.get(), use_.weights),
      buckets_(mostBuckets),
      schedules_(mostSchedules) {
  const codegen::Target& target = device_->target();
  checkSettings(settings_, target);
  admitConstants(settings_, graph);
  admitCompilation(settings_);
  model_ = lowerGraph(std::move(graph), target, settings_.precision, settings_.wide);
  symbols_ = symbolsOf(model_.graph);
  use_.lengthens = use_.lengthens && onlyGrows(model_, symbols_);
  if (!settings_.compileAhead && !symbols_.empty()) return;

  std::vector<Bucket> buckets;
  for (const SymbolValues& limits : allBuckets(symbols_)) {
    buckets.push_back(writeBucket(model_, target, limits, settings_));
  }
  if (buckets.empty() || settings_.tune || use_.weights) {
    install(std::move(buckets));
    return;
  }
  // The device gets every form of the weights that it will ever need, so each original can go as
  // soon as it has been read, and the two are never whole side by side.
  const auto drop = [&](ValueId id) {
    if (auto* constant = std::get_if<Constant>(&model_.graph[id].definition)) constant->tensor = {};
  };
  install(std::move(buckets), drop);
  for (ValueId id = 0; id < std::ssize(model_.graph.values); ++id) drop(id);
}

void CompiledGraph::install(std::vector<Bucket> buckets,
                            const WeightStore::OnSpent& onSpent) const {
  std::vector<CompiledKernel*> kernels;
  for (Bucket& bucket : buckets) {
    for (CompiledKernel& kernel : bucket.kernels) kernels.push_back(&kernel);
  }
  loader_.load(model_, kernels);
  malloc_trim(0);  // What the compiler freed is in pieces too small for weights
  weights_.bind(model_, kernels, onSpent);
  for (Bucket& bucket : buckets) {
    auto installed = std::make_shared<const Bucket>(std::move(bucket));
    if (auto* replaced = buckets_.find(hasLimits(installed->limits))) {
      *replaced = installed;
    } else {
      buckets_.add(installed);
    }
  }
}

std::shared_ptr<const Schedule> CompiledGraph::scheduleFor(const SymbolValues& sizes) const {
  const SymbolValues symbols = use_.lengthens ? roomFor(symbols_, sizes) : sizes;
  const std::scoped_lock lock(mutex_);
  const auto matches = [&](const auto& schedule) { return schedule->plan.symbols == symbols; };
  if (const auto* known = schedules_.find(matches)) return *known;

  const codegen::Target& target = device_->target();
  const SymbolValues limits = bucketOf(symbols_, symbols);
  if (buckets_.find(hasLimits(limits)) == nullptr) {
    admitRun(settings_, model_.graph, symbols, 0);
    admitCompilation(settings_);
    install({writeBucket(model_, target, limits, settings_)});
  }
  const std::shared_ptr<const Bucket> bucket = *buckets_.find(hasLimits(limits));
  Plan plan = makePlan(model_, target, symbols, blocksOf(*bucket), settings_.streams);
  admitRun(settings_, model_.graph, symbols, plan.arenaBytes);
  return schedules_.add(std::make_shared<const Schedule>(Schedule{bucket, std::move(plan)}));
}

void CompiledGraph::retune(const SymbolValues& limits, const Chooser& choose) const {
  const std::scoped_lock lock(mutex_);
  const auto* current = buckets_.find(hasLimits(limits));
  if (current != nullptr && (*current)->tuned) return;
  Bucket tuned{limits, choose(loader_, weights_), true};
  // To share one weight with the bucket that it replaces would keep all of that one's.
  if (buckets_.size() == 1) weights_.forget();
  install({std::move(tuned)});
  schedules_.clear();
}

}  // namespace smalti::internal::engine
