#pragma once

#include "engine/compiler/fusion/lower_graph.h"
#include "engine/runtime/code/graph_code.h"
#include "engine/support/settings.h"

namespace smalti::internal::engine {

/// One program for one of a model's kernels. ProgramLoader sets its function, and WeightStore its
/// constants.
struct CompiledKernel : KernelCode {
  int kernel = 0;  ///< In FusedModel::kernels
  codegen::Program program;
  std::string digest;  ///< Of the program's text
};

/// A model's kernels, for all sizes up to `limits`.
struct Bucket {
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
