#pragma once

#include <functional>

#include "codegen/backends/compile.h"
#include "engine/compiler/fusion/lower_graph.h"
#include "engine/devices/common/device.h"
#include "engine/support/settings.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::engine {

/// One program for one of a model's kernels, and all that launching it takes.
struct CompiledKernel {
  int kernel = 0;  ///< In FusedModel::kernels
  codegen::Program program;
  std::string digest;  ///< Of the program's text
  codegen::Signature signature;
  codegen::Geometry geometry;

  /// Set by ProgramLoader.
  std::shared_ptr<const Function> function;
  /// Set by WeightStore: one for each of the signature's buffers, null unless it is a constant.
  std::vector<Memory> constants;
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
CompiledKernel describeProgram(int kernel, codegen::Program program, const codegen::Target& target);

/// Writes a program for every kernel, in parallel. This needs no device.
Bucket writeBucket(const FusedModel& model, const codegen::Target& target,
                   const SymbolValues& limits, const Settings& settings);

/// The size of a program's buffer that is Bound or Packed.
Expr bufferBytesOf(const FusedModel& model, const CompiledKernel& kernel, int buffer);

/// Each kernel's Geometry::blocks.
Exprs blocksOf(const Bucket& bucket);

/// Runs `work`, and puts the kernel's nodes in front of the message of any error.
void inContextOf(const codegen::Kernel& kernel, const std::function<void()>& work);

}  // namespace smalti::internal::engine
