#pragma once

#include <list>

#include "engine/compiler/service/compile_service.h"
#include "engine/support/recent.h"

namespace smalti::internal::engine {

/// What a model means to do with one of its graphs.
struct GraphUse {
  GraphTraits traits;
  /// If it lengthens, the symbols that stay as they are meanwhile, such as the batch. They have
  /// their usual buckets.
  Exprs steady;
  /// Whether its outputs are states that it changes in place. They are no memory of the run's, and
  /// the tuner, which runs kernels on a run's own buffers, must leave them alone.
  bool storesInPlace = false;
  /// Whether to compile every bucket at once, if each symbol has an upper bound.
  bool compilesAhead = false;
  /// Whether no other graph is likely to want its weights.
  bool isAlone = false;
  /// Whether its sizes differ in most runs. Each bucket then has one schedule, for its limits.
  bool plansPerBucket = false;
  int64_t doublesFrom = usualDoubling;  ///< Of the buckets' limits
};

/// A graph's code. It is lowered for each regime, and compiled for each bucket, when a run first
/// needs that.
class CompiledGraph final : public GraphCode {
 public:
  CompiledGraph(Graph graph, std::shared_ptr<CompileService> service, GraphUse use);

  const Graph& graph() const override { return general_.model.graph; }
  const GraphTraits& traits() const override { return traits_; }
  std::shared_ptr<const Schedule> scheduleFor(const SymbolValues& sizes) const override;
  void tune(const Workbench& bench) const override;

  const Device& device() const { return *service_->device; }
  /// Its model's constants have no elements once no more buckets can be needed.
  std::shared_ptr<const Bucket> bucketFor(const SymbolValues& sizes) const;

 private:
  static constexpr size_t mostSchedules = 64;

  struct Lowering {
    FusedModel model;
    Numbering numbering;
  };

  Lowering lower(Graph graph, const SymbolValues& limits) const;
  SymbolValues plannedSizes(const SymbolValues& sizes) const;
  // These four need the lock.
  const Lowering& loweringFor(const SymbolValues& limits) const;
  Bucket write(const SymbolValues& limits) const;
  std::shared_ptr<const Bucket> findOrCompile(const SymbolValues& planned) const;
  /// Compiles the programs and places the weights of new buckets.
  void install(std::vector<Bucket> buckets, const std::function<void()>& release = {}) const;

  std::shared_ptr<CompileService> service_;
  const Settings& settings_;
  Lowering general_;  ///< Right at every size
  Graph source_;      ///< Empty unless there are other regimes
  Exprs symbols_;
  GraphTraits traits_;
  Exprs steady_;
  bool plansPerBucket_ = false;
  bool tunes_;
  bool storesInPlace_;
  int64_t doublesFrom_;

  /// Guards the rest, which only remembers what can be made again.
  mutable ForkSafeMutex mutex_;
  mutable std::list<Lowering> others_;
  mutable Recent<std::shared_ptr<const Bucket>> buckets_{mostBuckets};
  mutable Recent<std::shared_ptr<const Schedule>> schedules_{mostSchedules};
};

}  // namespace smalti::internal::engine
