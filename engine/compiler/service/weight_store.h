#pragma once

#include <unordered_map>

#include "engine/compiler/service/compiled_kernel.h"

namespace smalti::internal::engine {

/// Puts on a device the constants that programs name, packed as they ask. Each form of a constant
/// is made once, whichever buckets and candidates want it, and lives while any of them does.
class WeightStore {
 public:
  /// What the stores of several graphs of one model have placed, so that each finds the others'.
  class Commons;
  static std::shared_ptr<Commons> makeCommons();

  /// Packed forms are looked for in `archive`, which may be null, and offered to it.
  WeightStore(const Device& device, Archive* archive, std::shared_ptr<Commons> commons = nullptr)
      : device_(device), archive_(archive), commons_(std::move(commons)) {}

  /// Hears, from any thread, of a constant that the rest of a call to `bind` will not read.
  using OnSpent = std::function<void(ValueId)>;

  /// Sets each kernel's `constants`. Those that are new share one allocation.
  void bind(const FusedModel& model, std::span<CompiledKernel* const> kernels,
            const OnSpent& onSpent = {});

  /// Makes later calls share nothing with earlier ones, so that those allocations can go.
  void forget() { placed_.clear(); }

  /// The bytes of the distinct constants that a bucket's programs name.
  static int64_t bytesOf(const FusedModel& model, const Bucket& bucket);

 private:
  /// How one constant buffer is made.
  struct Recipe {
    ElementType type;
    /// By the id with which `body` loads it. Without a body, the one value that is copied.
    std::map<int, ValueId> sources;
    Exprs axes;
    Expr body;
    int64_t bytes;
    bool operator==(const Recipe&) const = default;
  };
  struct RecipeHash {
    size_t operator()(const Recipe& recipe) const;
  };

  static std::optional<Recipe> recipeOf(const FusedModel& model, const CompiledKernel& kernel,
                                        int buffer);
  static Tensor sourceOf(const Graph& graph, const Recipe& recipe, int id);
  /// Empty if the archive has no part in it.
  std::string archiveKeyOf(const Graph& graph, const Recipe& recipe) const;
  /// The bytes, if they are in the model or the archive; else null.
  Memory findMade(const Graph& graph, const Recipe& recipe, const std::string& key) const;
  void pack(const Graph& graph, const Recipe& recipe, const std::string& key,
            const Memory& destination) const;
  std::vector<Memory> place(const Graph& graph, const std::vector<const Recipe*>& recipes,
                            const OnSpent& onSpent) const;

  const Device& device_;
  Archive* archive_;
  std::shared_ptr<Commons> commons_;
  std::unordered_map<Recipe, std::weak_ptr<std::byte>, RecipeHash> placed_;
};

}  // namespace smalti::internal::engine
