#pragma once

// Kernels are right for all sizes up to those that they were written for, so sizes are rounded up
// to a short ladder, 1, 4, 16, 32, 64, 128 and so on, and each rung is compiled once. A bucket is
// named by its limits: one rung for each symbol.

#include "engine/compiler/fusion/lower_graph.h"
#include "engine/runtime/code/graph_code.h"
#include "engine/support/settings.h"

namespace smalti::internal::engine {

/// The most buckets that are compiled ahead of use.
constexpr size_t mostBuckets = 256;

/// The distinct symbols in the shapes of a graph's inputs.
Exprs symbolsOf(const Graph& graph);

/// Limits are 1, 4 and so on up to this, and then double. Below it the best schedule seldom
/// changes, and each limit costs a round of compilation.
constexpr int64_t usualDoubling = 16;

/// The bucket that serves `values`. No limit is above its symbol's upper bound.
SymbolValues bucketOf(const Exprs& symbols, const SymbolValues& values,
                      int64_t doublesFrom = usualDoubling);

/// The limits of a bucket with room for sizes that grow from `values` for a long time.
SymbolValues roomFor(const Exprs& symbols, const SymbolValues& values);

/// Every bucket there is, or none if a symbol has no upper bound or there are over `mostBuckets`.
std::vector<SymbolValues> allBuckets(const Exprs& symbols, int64_t doublesFrom = usualDoubling);

/// One program for one of a model's kernels. CompileService sets its function, and WeightStore its
/// constants.
struct CompiledKernel : KernelCode {
  const FusedModel* model = nullptr;
  int kernel = 0;            ///< In FusedModel::kernels
  codegen::Program program;  ///< Only its name and buffers, if an earlier kernel has the same
  std::string digest;        ///< Of the program
};

/// A model's kernels, for all sizes up to `limits`.
struct Bucket {
  const FusedModel* model;
  SymbolValues limits;
  std::vector<CompiledKernel> kernels;
  bool tuned = false;
};

/// Everything in a target, for the keys of what is cached or saved.
std::string keyOf(const codegen::Target& target);

/// The key of the tuner's choice among `count` candidates, the first of which is `favourite`.
std::string choiceKeyOf(const codegen::Kernel& kernel, const codegen::Target& target,
                        const SymbolValues& limits, const CompiledKernel& favourite, size_t count);
/// The position that is stored under such a key, if it is one.
std::optional<size_t> parseChoice(const std::optional<std::string>& stored, size_t count);

/// Analyses `program`, and leaves it to be loaded.
CompiledKernel describeProgram(const FusedModel& model, int kernel, codegen::Program program,
                               const codegen::Target& target);

/// Writes a program for every kernel, in parallel. This needs no device.
Bucket writeBucket(const FusedModel& model, const codegen::Target& target,
                   const SymbolValues& limits, const Settings& settings);

/// Each kernel's Geometry::blocks.
Exprs blocksOf(const Bucket& bucket);

}  // namespace smalti::internal::engine
