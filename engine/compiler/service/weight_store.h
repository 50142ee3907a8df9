#pragma once

#include <unordered_map>

#include "engine/compiler/service/buckets.h"

namespace smalti::internal::engine {

/// Puts on a device the constants that a model's programs name, packed as they ask. Each form of a
/// constant is made once, whichever graphs, buckets and candidates want it, and lives while any of
/// them does. Any thread may use it.
class WeightStore {
 public:
  /// Packed forms are looked for in `archive`, which may be null, and offered to it.
  WeightStore(const Device& device, Archive* archive) : device_(device), archive_(archive) {}

  /// Sets each kernel's constants. Those that are new share one allocation.
  ///
  /// With `release`, no later call will want them. It is called once the graph's own tensors are no
  /// longer needed; each is then freed as soon as its last form has been made.
  void bind(std::span<CompiledKernel* const> kernels, const std::function<void()>& release = {});

  /// Makes later calls share nothing with earlier ones, so that those allocations can go.
  void forget();

  /// The bytes of the distinct constants that a bucket's programs name.
  static int64_t bytesOf(const Bucket& bucket);

 private:
  /// Known by its elements, since each graph numbers its values and folds its constants itself.
  struct Source {
    Tensor tensor;
    ValueId value;  ///< Tells apart those that have no elements any more

    size_t hash() const;
    bool operator==(const Source& other) const;
  };
  /// How one constant buffer is made.
  struct Recipe {
    ElementType type;
    /// By the id with which `body` loads it. Without a body, the one value that is copied.
    std::map<int, Source> sources;
    Exprs axes;
    Expr body;
    int64_t bytes;
    bool operator==(const Recipe&) const = default;
  };
  struct RecipeHash {
    size_t operator()(const Recipe& recipe) const;
  };

  static std::optional<Recipe> recipeOf(const CompiledKernel& kernel, size_t argument);
  /// Empty if the archive has no part in it.
  std::string archiveKeyOf(const Recipe& recipe) const;
  /// Whether a CPU's large packed form has the very bytes of the one constant that it is made of.
  bool repeatsSource(const Recipe& recipe) const;
  /// The bytes, if they are in the model or the archive; else null.
  Memory findMade(const Recipe& recipe, const std::string& key) const;
  void pack(const Recipe& recipe, const std::string& key, const Memory& destination) const;
  /// If it `spends` them, each recipe loses its sources once it is made.
  std::vector<Memory> place(std::vector<Recipe>& recipes, bool spends) const;

  const Device& device_;
  Archive* archive_;
  ForkSafeMutex mutex_;
  std::unordered_map<Recipe, std::weak_ptr<std::byte>, RecipeHash> placed_;
};

}  // namespace smalti::internal::engine
