#include "engine/runtime/loading/loaded_graph.h"

#include "engine/runtime/executor/launches.h"
#include "engine/runtime/loading/background.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/runtime/plan/make_plan.h"
#include "ops/support/log.h"

namespace smalti::internal::engine {
namespace {

auto hasLimits(const SymbolValues& limits) {
  return [&limits](const auto& bucket) { return bucket->limits == limits; };
}

void logBuckets(std::string_view action, std::span<const Bucket> buckets) {
  for (const Bucket& it : buckets)
    logInfo("{} {} kernels for {}", action, it.kernels.size(), describeBucket(it.limits));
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

void admitCompilation(const Settings& settings) {
  if (settings.mayCompile && !settings.mayCompile())
    unsupported("these inputs need code that is not compiled yet, and compiling is refused");
}

double bytesAt(ElementType type, const Shape& shape, const SymbolValues& symbols) {
  double bytes = bytesOf(type);
  for (const int64_t size : evaluate(shape, symbols)) bytes *= static_cast<double>(size);
  return bytes;
}

Graph portsOf(const GraphRecord& record) {
  Graph graph{.requirements = record.requirements};
  for (const Declaration& it : record.inputs)
    graph.inputs.push_back({it.name, graph.add({it.type, it.shape, Input{}})});
  for (const Declaration& it : record.outputs)
    graph.outputs.push_back({it.name, graph.add({it.type, it.shape, Input{}})});
  return graph;
}

LoadedGraph::LoadedGraph(GraphRecord record, Origin origin, std::shared_ptr<Loader> loader,
                         std::shared_ptr<const LoadedGraph> placer)
    : record_(std::move(record)),
      key_(std::move(origin.key)),
      isNew_(origin.isNew),
      loader_(std::move(loader)),
      placer_(std::move(placer)),
      ports_(portsOf(record_)),
      symbols_(symbolsOf(ports_)),
      compiler_(std::move(origin.compiler)) {
  if (settings_.readsArchive() && !key_.empty()) {
    if (const auto list = settings_.archive->find(Store::Kind::Record, "buckets " + key_))
      saved_ = decode<std::vector<SymbolValues>>(list->text());
  }
  if (!use_.compilesAhead && !symbols_.empty()) return;
  const std::vector<SymbolValues> all = allBuckets(symbols_, ladder_);
  if (all.empty()) return;
  // The device gets every form of the weights that it will ever need, so each original can go as
  // soon as it has been read, and the two are never whole side by side.
  const bool isLast = use_.isAlone && !tunes_;
  prepare(all, isNew_ ? Leave::Given : Leave::Needed, isLast ? Occasion::Last : Occasion::Usual);
  if (isLast) compiler_.reset();
}

SymbolValues LoadedGraph::plannedSizes(const SymbolValues& sizes) const {
  if (!use_.lengthens) return use_.plansPerBucket ? limitsFor(sizes) : sizes;
  SymbolValues planned = roomFor(symbols_, sizes);
  for (const auto& [name, limit] : bucketOf(use_.steady, sizes)) planned[name] = limit;
  return planned;
}

SymbolValues LoadedGraph::limitsFor(const SymbolValues& planned) const {
  return bucketOf(symbols_, planned, ladder_);
}

SymbolValues LoadedGraph::roomyLimits(const SymbolValues& sizes, int64_t mostElements) const {
  constexpr int64_t farFromOverflow = int64_t{1} << 52;
  return roomyBucket(symbols_, sizes,
                     {scratch_,
                      {record_.elements, std::min(mostElements, farFromOverflow)},
                      {record_.operations, farFromOverflow}});
}

// Getting buckets

std::string LoadedGraph::keyOf(const SymbolValues& limits) const {
  return key_.empty() ? "" : "bucket " + key_ + encode(limits);
}

LoadedGraph::Stored LoadedGraph::fromStores(std::span<const SymbolValues> limits) const {
  std::vector<Bucket> buckets;
  for (const SymbolValues& each : limits) {
    const auto bytes = loader_->findRecord(keyOf(each));
    if (!bytes) return {};
    Bucket& bucket = buckets.emplace_back(decode<Bucket>(bytes->text()));
    std::shared_ptr<const Fusion>& fusion = fusions_[bucket.fusionName];
    if (const auto stored = fusion ? std::nullopt : loader_->findRecord(bucket.fusionName))
      fusion = std::make_shared<const Fusion>(decode<Fusion>(stored->text()));
    if (!fusion) return {};
  }
  std::vector<KernelCode*> kernels;
  for (Bucket& bucket : buckets) {
    for (KernelCode& kernel : bucket.kernels) kernels.push_back(&kernel);
  }
  if (!loader_->loadFunctions(kernels, {})) return {};
  if (!loader_->placeWeights(kernels, nullptr)) buckets.clear();
  logBuckets("loaded", buckets);
  return {std::move(buckets), true};
}

std::vector<Bucket> LoadedGraph::compile(std::span<const SymbolValues> limits,
                                         Occasion occasion) const {
  std::vector<Bucket> buckets = compiler_->get()->compile(limits, occasion);
  logBuckets("compiled", buckets);
  if (key_.empty()) return buckets;
  std::set<std::string> kept;
  for (const Bucket& bucket : buckets) {
    if (kept.insert(bucket.fusionName).second)
      loader_->keepRecord(bucket.fusionName, encode(*bucket.fusion));
    loader_->keepRecord(keyOf(bucket.limits), encode(bucket));
  }
  return buckets;
}

void LoadedGraph::install(std::vector<Bucket> buckets) const {
  for (Bucket& bucket : buckets) {
    std::shared_ptr<const Fusion>& fusion = fusions_[bucket.fusionName];
    if (!fusion) fusion = bucket.fusion;
    bucket.fusion = fusion;
    auto installed = std::make_shared<const Bucket>(std::move(bucket));
    if (auto* replaced = buckets_.find(hasLimits(installed->limits))) {
      *replaced = installed;
    } else {
      buckets_.add(installed);
      ++loader_->buckets;
    }
  }
}

std::shared_ptr<const Bucket> LoadedGraph::find(const SymbolValues& limits) const {
  if (buckets_.find(hasLimits(limits)) == nullptr) install(fromStores({&limits, 1}).buckets);
  const auto* found = buckets_.find(hasLimits(limits));
  return found != nullptr ? *found : nullptr;
}

std::shared_ptr<const Bucket> LoadedGraph::findOrCompile(const SymbolValues& limits,
                                                         Occasion occasion) const {
  prepare({limits}, Leave::Needed, occasion);
  return find(limits);
}

void LoadedGraph::prepare(std::vector<SymbolValues> limits, Leave leave, Occasion occasion) const {
  std::ranges::sort(limits);
  limits.erase(std::ranges::unique(limits).begin(), limits.end());
  if (settings_.writesArchive() && !key_.empty()) {
    prepared_.insert(limits.begin(), limits.end());
    loader_->keepRecord("buckets " + key_, encode(prepared_));
  }
  std::erase_if(limits, [&](const auto& it) { return buckets_.find(hasLimits(it)) != nullptr; });
  if (limits.empty()) return;
  auto [buckets, hasCode] = fromStores(limits);
  if (buckets.empty()) {
    if (leave == Leave::Needed && !hasCode) admitCompilation(settings_);
    buckets = compile(limits, occasion);
  }
  install(std::move(buckets));
}

void LoadedGraph::prepareAround(const SymbolValues& sizes) const {
  SymbolValues own;
  for (const Expr& it : symbols_)
    own[it.name()] = sizes.contains(it.name()) ? sizes.at(it.name()) : it.bounds().low;
  std::vector<SymbolValues> limits = allBuckets(symbols_, ladder_);
  const auto isBounded = [](const Expr& it) { return it.bounds().high < Bounds::unbounded; };
  if (limits.empty() && std::ranges::all_of(symbols_, isBounded))
    limits = diagonalBuckets(symbols_, ladder_);
  // Without records, an engine cannot say what buckets it has.
  const bool needsStandIn = limits.empty() && !key_.empty();
  // A GPU is much faster with indices of 32 bits, so it gets a stand-in that has those too.
  if (needsStandIn && loader_->target.isGpu()) limits.push_back(roomyLimits(own, INT32_MAX / 2));
  limits.push_back(own);
  for (SymbolValues& each : limits) each = limitsFor(plannedSizes(each));
  if (placer_) placer_->prepareAround(sizes);
  const std::scoped_lock lock(mutex_);
  prepare(std::move(limits), Leave::Given, Occasion::Usual);
  if (needsStandIn) prepare({roomyLimits(plannedSizes(own))}, Leave::Given, Occasion::StandIn);
}

void LoadedGraph::prepareStandIn() const {
  SymbolValues least;
  for (const Expr& it : symbols_) least[it.name()] = it.bounds().low;
  const std::scoped_lock lock(mutex_);
  if (!compiler_ || !saved_.empty()) return;
  const SymbolValues limits = roomyLimits(least);
  if (!find(limits) && (isNew_ || !settings_.mayCompile || settings_.mayCompile()))
    prepare({limits}, Leave::Given, Occasion::StandIn);
}

// Standing in

void LoadedGraph::compileInBackground(const SymbolValues& limits, Pending& pending) const {
  std::vector<Bucket> buckets;
  try {
    buckets = compile({&limits, 1}, Occasion::Background);
  } catch (const std::exception& error) {
    pending.failure = error.what();
  }
  const std::scoped_lock lock(mutex_);
  if (!buckets.empty()) pending_.erase(limits);
  install(std::move(buckets));
  pending.hasEnded = true;
}

std::shared_ptr<LoadedGraph::Pending> LoadedGraph::post(const SymbolValues& limits) const {
  if (const auto known = pending_.find(limits);
      known != pending_.end() && known->second->process.isCurrent()) {
    Pending& pending = *known->second;
    if (!pending.hasEnded) return known->second;
    if (const std::string failure = std::exchange(pending.failure, {}); !failure.empty())
      loader_->warn("slower code stands in for what could not be compiled: " + failure);
    return nullptr;
  }
  if (settings_.mayCompile && !settings_.mayCompile()) return std::make_shared<Pending>();
  const auto pending = pending_[limits] = std::make_shared<Pending>();
  postInBackground(loader_.get(), [self = weak_from_this(), limits, pending] {
    if (const auto graph = self.lock()) graph->compileInBackground(limits, *pending);
  });
  return pending;
}

LoadedGraph::Choice LoadedGraph::choose(const SymbolValues& planned) const {
  const SymbolValues limits = limitsFor(planned);
  const SymbolValues* saved = tightestOf(saved_, planned);
  const bool standsIn = settings_.compilesInBackground && !tunes_;
  if (saved != nullptr && !standsIn) return {findOrCompile(*saved)};
  if (const auto own = pending_.contains(limits) ? nullptr : find(limits)) return {own};
  if (!use_.storesInPlace) admitRun(ports_, planned, 0, settings_.mostRunBytes);
  if (!standsIn) return {findOrCompile(limits)};

  std::vector<SymbolValues> known = saved_;
  for (const auto& bucket : buckets_) known.push_back(bucket->limits);
  const SymbolValues* tightest = tightestOf(known, planned);
  const auto larger =
      findOrCompile(tightest != nullptr ? *tightest : roomyLimits(planned), Occasion::StandIn);
  return {larger, larger->limits != limits ? post(limits) : nullptr};
}

std::shared_ptr<const Schedule> LoadedGraph::scheduleFor(const SymbolValues& sizes) const {
  const SymbolValues symbols = plannedSizes(sizes);
  const std::scoped_lock lock(mutex_);
  schedules_.removeIf([](const auto& schedule) { return schedule->isOutdated(); });
  const auto matches = [&](const auto& schedule) { return schedule->plan.symbols == symbols; };
  if (const auto* known = schedules_.find(matches)) return *known;

  const auto [bucket, pending] = choose(symbols);
  Schedule schedule{.bucket = bucket,
                    .plan = makePlan(*bucket->fusion, loader_->device->target(), symbols,
                                     bucket->blocks(), settings_.streams),
                    .wantsTuning = tunes_ && !bucket->tuned};
  if (pending) {
    constexpr std::chrono::seconds patience{15};
    schedule.outdated = {pending, &pending->hasEnded};
    schedule.expiry = std::chrono::steady_clock::now() + patience;
  }
  if (!use_.storesInPlace)
    admitRun(ports_, symbols, schedule.plan.arenaBytes, settings_.mostRunBytes);
  return schedules_.add(std::make_shared<const Schedule>(std::move(schedule)));
}

void LoadedGraph::tune(const Workbench& bench) const {
  const std::scoped_lock lock(mutex_);
  const SymbolValues limits = limitsFor(plannedSizes(bench.plan.symbols));
  if (findOrCompile(limits)->tuned) return;  // By another thread
  install({compiler_->get()->tune(bench, limits)});
  schedules_.clear();
}

}  // namespace smalti::internal::engine
