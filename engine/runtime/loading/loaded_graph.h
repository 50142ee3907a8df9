#pragma once

#include <set>

#include "engine/runtime/loading/compilers.h"
#include "engine/runtime/loading/loader.h"
#include "engine/support/recent.h"
#include "ops/support/lazy.h"

namespace smalti::internal::engine {

/// A graph's code. For the sizes of a run it takes the first of these that there is:
///
///   their own bucket, if it is loaded or in a store
///   a larger bucket of a saved engine's
///   with Settings::compilesInBackground, any larger bucket, until their own has been compiled
///   their own bucket, compiled now
///
/// But without that setting a saved engine's buckets come first, so that its answers do not depend
/// on the cache.
class LoadedGraph final : public GraphCode, public std::enable_shared_from_this<LoadedGraph> {
 public:
  struct Origin {
    std::string key;  ///< In the stores, or empty
    /// Called when a bucket is first to be compiled.
    std::function<std::shared_ptr<GraphCompiler>()> compiler;
    /// Whether it has just been lowered, with the leave of Settings::mayCompile.
    bool isNew = false;
  };

  LoadedGraph(GraphRecord record, Origin origin, std::shared_ptr<Loader> loader,
              std::shared_ptr<const LoadedGraph> placer = nullptr);

  const Graph& graph() const override { return ports_; }
  const GraphTraits& traits() const override { return traits_; }
  std::shared_ptr<const Schedule> scheduleFor(const SymbolValues& sizes) const override;
  void tune(const Workbench& bench) const override;

  /// Loads what any run within the symbols' bounds needs, if each has one; and otherwise what runs
  /// at `sizes` need, and a bucket for far larger ones. The same for its placer.
  void prepareAround(const SymbolValues& sizes) const;
  /// Loads a bucket that can stand in for most others, unless it has them all.
  void prepareStandIn() const;

 private:
  static constexpr size_t mostSchedules = 64;
  using Occasion = GraphCompiler::Occasion;

  /// A bucket that has been given to the background.
  struct Pending {
    std::atomic<bool> hasEnded = false;
    std::string failure;
    Process process;
  };
  struct Choice {
    std::shared_ptr<const Bucket> bucket;
    std::shared_ptr<Pending> pending;
  };

  SymbolValues plannedSizes(const SymbolValues& sizes) const;
  SymbolValues limitsFor(const SymbolValues& planned) const;
  /// See roomyBucket. No tensor in it has over `mostElements`.
  SymbolValues roomyLimits(const SymbolValues& sizes, int64_t mostElements = INT64_MAX) const;
  std::string keyOf(const SymbolValues& limits) const;
  std::vector<Bucket> compile(std::span<const SymbolValues> limits, Occasion occasion) const;
  void compileInBackground(const SymbolValues& limits, Pending& pending) const;

  // These need the lock.
  struct Stored {
    std::vector<Bucket> buckets;  ///< All of them, or none
    bool hasCode = false;         ///< If so, only weights can be missing
  };
  Stored fromStores(std::span<const SymbolValues> limits) const;
  void install(std::vector<Bucket> buckets) const;
  /// Null unless it is loaded, or is in a store.
  std::shared_ptr<const Bucket> find(const SymbolValues& limits) const;
  std::shared_ptr<const Bucket> findOrCompile(const SymbolValues& limits,
                                              Occasion occasion = Occasion::Usual) const;
  /// Whether Settings::mayCompile is yet to be asked.
  enum class Leave : uint8_t { Needed, Given };
  void prepare(std::vector<SymbolValues> limits, Leave leave, Occasion occasion) const;
  Choice choose(const SymbolValues& planned) const;
  std::shared_ptr<Pending> post(const SymbolValues& limits) const;

  const GraphRecord record_;
  const GraphUse& use_ = record_.use;
  const std::string key_;
  const bool isNew_;
  const std::shared_ptr<Loader> loader_;
  const Settings& settings_ = loader_->settings;
  const std::shared_ptr<const LoadedGraph> placer_;
  const GraphTraits traits_{use_.renewals, placer_, use_.lengthens};
  const bool tunes_ = settings_.tune && !use_.storesInPlace;
  /// What loose limits may have a thread reserve. It touches only what the run's sizes need.
  const Volumes scratch_{record_.localBytes, 256 << 20};
  /// A plan that is for a bucket's limits would pay for loose ones.
  const Ladder ladder_{use_.doublesFrom,
                       !loader_->target.isGpu() && !use_.lengthens && !use_.plansPerBucket,
                       scratch_};
  Graph ports_;
  Exprs symbols_;
  std::vector<SymbolValues> saved_;  ///< The buckets of the engine that is being read
  /// Nothing once every bucket is loaded.
  std::optional<Lazy<std::shared_ptr<GraphCompiler>>> compiler_;

  /// Guards the rest, which only remembers what can be made again.
  mutable ForkSafeMutex mutex_;
  mutable std::map<std::string, std::shared_ptr<const Fusion>> fusions_;
  mutable Recent<std::shared_ptr<const Bucket>> buckets_{mostBuckets};
  mutable Recent<std::shared_ptr<const Schedule>> schedules_{mostSchedules};
  mutable std::map<SymbolValues, std::shared_ptr<Pending>> pending_;
  mutable std::set<SymbolValues> prepared_;  ///< For the engine that is being written
};

/// A graph with only the ports and the requirements.
Graph portsOf(const GraphRecord& record);

/// Throws if Settings::mayCompile refuses.
void admitCompilation(const Settings& settings);

/// The bytes of a tensor, which may be too many for an integer.
double bytesAt(ElementType type, const Shape& shape, const SymbolValues& symbols);

}  // namespace smalti::internal::engine
