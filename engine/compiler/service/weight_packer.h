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

  Memory find(const Weight& weight) const override;
  void pack(const Weight& weight, std::byte* destination) const override;
  void finish(const Weight& weight) override { parts_.at(weight.name).clear(); }

 private:
  /// How one constant buffer is made.
  struct Part {
    std::string name;
    ElementType type;
    /// By the id with which `body` loads it. Without a body, the one constant that is copied.
    std::vector<Tensor> sources;
    Exprs axes;
    Expr body;
    int64_t bytes;
    int64_t offset = 0;  ///< In its weight
  };

  std::optional<Part> partOf(const CompiledKernel& kernel, size_t argument,
                             const ConstantDigests& digests) const;
  bool repeatsSource(const Part& part) const;

  Repeats* repeats_;
  std::unordered_map<std::string, std::vector<Part>> parts_;  ///< By the name of their weight
};

}  // namespace smalti::internal::engine
