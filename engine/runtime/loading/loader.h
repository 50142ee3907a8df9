#pragma once

#include <unordered_map>

#include "engine/runtime/code/graph_code.h"
#include "engine/runtime/loading/packing.h"
#include "engine/support/settings.h"

namespace smalti::internal::engine {

/// Everything in a target, for the keys of what is cached or saved.
std::string keyOf(const codegen::Target& target);

/// Throws unless a model can run on `target` with these settings.
void checkSettings(const Settings& settings, const codegen::Target& target);

/// Whether a model's records may be kept. Only what the cost model has chosen is the same in every
/// process.
bool hasRecords(const Settings& settings, const std::string& modelDigest);

/// Of the distinct constants that its programs name.
int64_t weightBytesOf(const Bucket& bucket);

/// Makes the weights that no store has. Several threads use it at once.
class WeightMaker {
 public:
  virtual const Recipe& recipeOf(const Weight& weight) const = 0;
  /// Lets go of what the weight is made from.
  virtual void finish(const Weight& weight) = 0;

 protected:
  ~WeightMaker() = default;
};

/// Puts a model's code and weights on its device. Each is loaded once, whichever graphs, buckets
/// and candidates want it, and lives while any of them does. Any thread may use it.
class Loader {
 public:
  /// How to get the code that no store has.
  struct Compilation {
    std::function<CompiledCode(const KernelCode&)> compile;
    /// If it is set, a kernel that fails is reported to it, and left without a function.
    std::function<void(const std::string&)> onFailure;
    /// Whether to call none of the Settings' callbacks.
    bool isQuiet = false;
    /// Whether to keep to itself what an assembler says of the code's speed.
    bool mayBeSlow = false;
  };

  /// The stores are Settings::archive and `cache`. Either may be null.
  Loader(std::shared_ptr<const Device> device, Settings settings, std::shared_ptr<Store> cache);

  /// Sets each kernel's function, in parallel. False if the code of one is not to be had.
  bool loadFunctions(std::span<KernelCode* const> kernels, const Compilation& compilation);
  /// Sets each kernel's constants, or returns false. Those that are copied share one allocation.
  /// If it `keeps` them, those that `maker` makes are offered to the stores.
  bool placeWeights(std::span<KernelCode* const> kernels, WeightMaker* maker, bool keeps = true);
  /// Makes later calls share no weight with earlier ones, so that those allocations can go.
  void forgetWeights();

  /// The key of a model's records, or empty unless it `hasRecords`. `use` spells all else that they
  /// depend on.
  std::string modelKeyOf(const std::string& modelDigest, std::string_view use) const;
  /// An empty key finds nothing, and keeps nothing.
  std::optional<importers::FileBytes> findRecord(const std::string& key) const;
  void keepRecord(const std::string& key, std::string_view bytes) const;

  /// Settings::warn, one call at a time.
  void warn(const std::string& message);

  const std::shared_ptr<const Device> device;
  const Settings settings;
  /// What the code is compiled for: the device's, but with Settings::processors.
  const codegen::Target target;
  std::atomic<int> buckets = 0;  ///< That have been loaded, of any graph

 private:
  std::shared_ptr<const Function> loadFunction(const KernelCode& kernel,
                                               const Compilation& compilation,
                                               std::string& warning);

  const std::string targetKey_ = keyOf(target);
  std::shared_ptr<Store> cache_;
  std::vector<Store*> stores_;  ///< The archive first
  std::atomic<bool> hasMissedArchive_ = false;

  ForkSafeMutex callbackMutex_, functionsMutex_, weightsMutex_;
  std::unordered_map<std::string, std::weak_ptr<const Function>> functions_;  ///< By digest
  std::unordered_map<std::string, std::weak_ptr<std::byte>> weights_;         ///< By name
};

}  // namespace smalti::internal::engine
