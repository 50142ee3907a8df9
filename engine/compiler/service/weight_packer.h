#pragma once

#include "engine/compiler/service/write_bucket.h"

namespace smalti::internal::engine {

/// By ValueId, a digest of each constant's bytes.
using ConstantDigests = std::vector<std::string>;

ConstantDigests digestConstants(const Graph& graph);

/// Names the weights that programs want after their contents, and packs them as they ask. Equal
/// forms of equal constants get one name, whichever graphs, models and processes want them.
class WeightPacker final : public WeightMaker {
 public:
  /// For each packed form that has been looked at, whether it repeats its constant's bytes.
  using Repeats = std::unordered_map<std::string, bool>;

  /// With `repeats`, such a form is that constant, and a CPU holds the two once.
  explicit WeightPacker(Repeats* repeats = nullptr) : repeats_(repeats) {}

  /// Sets the weights of the kernels, which are of one model. Their small constants share one.
  void name(std::span<CompiledKernel* const> kernels, const ConstantDigests& digests);

  const Recipe& recipeOf(const Weight& weight) const override { return recipes_.at(weight.name); }
  void finish(const Weight& weight) override { recipes_.at(weight.name) = {}; }

 private:
  std::optional<Packing> partOf(const CompiledKernel& kernel, size_t argument,
                                const ConstantDigests& digests) const;
  bool repeatsSource(const Packing& part) const;

  Repeats* repeats_;
  std::unordered_map<std::string, Recipe> recipes_;  ///< By the name of their weight
};

}  // namespace smalti::internal::engine
