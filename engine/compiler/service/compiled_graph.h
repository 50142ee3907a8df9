#pragma once

#include "engine/compiler/service/compile_service.h"
#include "engine/support/recent.h"

namespace smalti::internal::engine {

/// What a model means to do with one of its graphs.
struct GraphUse {
  /// As GraphTraits has them; see also kv_caches.h.
  std::vector<bool> appends;
  bool lengthens = false;
  /// Whether to compile every bucket at once, if each symbol has an upper bound.
  bool compilesAhead = false;
  /// Whether no other graph is likely to want its weights.
  bool isAlone = false;
};

/// A graph's code, compiled for each bucket of sizes when a run first needs it.
class CompiledGraph final : public GraphCode {
 public:
  CompiledGraph(Graph graph, std::shared_ptr<CompileService> service, GraphUse use);

  const Graph& graph() const override { return model_.graph; }
  const GraphTraits& traits() const override { return traits_; }
  std::shared_ptr<const Schedule> scheduleFor(const SymbolValues& sizes) const override;
  void tune(const Workbench& bench) const override;

  /// Its constants have no elements once no more buckets can be needed.
  const FusedModel& model() const { return model_; }
  const Device& device() const { return *service_->device; }
  std::shared_ptr<const Bucket> bucketFor(const SymbolValues& sizes) const;

 private:
  static constexpr size_t mostSchedules = 64;

  SymbolValues plannedSizes(const SymbolValues& sizes) const;
  // These two need the lock.
  std::shared_ptr<const Bucket> findOrCompile(const SymbolValues& planned) const;
  /// Compiles the programs and places the weights of new buckets.
  void install(std::vector<Bucket> buckets, const std::function<void()>& release = {}) const;

  std::shared_ptr<CompileService> service_;
  const Settings& settings_;
  FusedModel model_;
  Exprs symbols_;
  GraphTraits traits_;

  /// Guards the rest, which only remembers what can be made again.
  mutable ForkSafeMutex mutex_;
  mutable Recent<std::shared_ptr<const Bucket>> buckets_{mostBuckets};
  mutable Recent<std::shared_ptr<const Schedule>> schedules_{mostSchedules};
};

}  // namespace smalti::internal::engine
