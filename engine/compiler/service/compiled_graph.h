#pragma once

#include <mutex>

#include "engine/compiler/service/program_loader.h"
#include "engine/compiler/service/weight_store.h"
#include "engine/runtime/plan/plan.h"
#include "engine/support/recent.h"
#include "ops/support/fork.h"

namespace smalti::internal::engine {

/// All that a run at one set of sizes needs, but for its buffers.
struct Schedule {
  std::shared_ptr<const Bucket> bucket;
  Plan plan;
};

/// Throws unless a graph can be compiled for `target` with these settings.
void checkSettings(const Settings& settings, const codegen::Target& target);

/// What is particular to one of the graphs of a model that has states.
struct StateUse {
  /// For each state, whether the graph's output is only what it appends: see grow_in_place.h.
  std::vector<bool> appends;
  /// Whether each run is a little longer than the last. A schedule then has room for many sizes.
  bool lengthens = false;
  bool padded = false;  ///< Whether it is for caches that some sequence does not fill
  std::shared_ptr<WeightStore::Commons> weights;
};

/// A graph on a device, for every size. Any number of threads may share it.
class CompiledGraph {
 public:
  /// Picks a program for each kernel of the bucket that is being tuned.
  using Chooser = std::function<std::vector<CompiledKernel>(ProgramLoader&, WeightStore&)>;

  CompiledGraph(Graph graph, std::shared_ptr<const Device> device, Settings settings,
                StateUse use = {});

  /// Its constants have no elements once no more buckets can be needed.
  const FusedModel& model() const { return model_; }
  const Device& device() const { return *device_; }
  const Settings& settings() const { return settings_; }
  bool appendsTo(size_t state) const { return state < use_.appends.size() && use_.appends[state]; }
  bool lengthens() const { return use_.lengthens; }
  bool isPadded() const { return use_.padded; }

  /// If the graph lengthens, the plan's symbols may exceed `sizes`.
  std::shared_ptr<const Schedule> scheduleFor(const SymbolValues& sizes) const;

  /// Replaces a bucket by a tuned one, unless another thread has done so.
  void retune(const SymbolValues& limits, const Chooser& choose) const;

 private:
  /// Compiles the programs and places the weights of new buckets.
  void install(std::vector<Bucket> buckets, const WeightStore::OnSpent& onSpent = {}) const;

  std::shared_ptr<const Device> device_;
  Settings settings_;
  StateUse use_;
  FusedModel model_;
  Exprs symbols_;

  mutable ops::ForkSafeMutex
      mutex_;  ///< Guards the rest, which only remembers what can be made again
  mutable ProgramLoader loader_;
  mutable WeightStore weights_;
  mutable Recent<std::shared_ptr<const Bucket>> buckets_;
  mutable Recent<std::shared_ptr<const Schedule>> schedules_;
};

}  // namespace smalti::internal::engine
