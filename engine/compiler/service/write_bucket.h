#pragma once

#include "engine/compiler/fusion/lower_graph.h"
#include "engine/runtime/loading/loader.h"

namespace smalti::internal::engine {

/// One program for one of a model's kernels.
struct CompiledKernel : KernelCode {
  const FusedModel* model = nullptr;
  int kernel = 0;            ///< In FusedModel::kernels
  codegen::Program program;  ///< Only its name and buffers, if an earlier kernel has the same
};

/// The programs of a model's kernels, for all sizes up to `limits`.
struct WrittenBucket {
  const FusedModel* model;
  SymbolValues limits;
  std::vector<CompiledKernel> kernels;
};

/// The key of the tuner's choice among `count` candidates, the first of which is `favourite`.
std::string choiceKeyOf(const codegen::Kernel& kernel, const codegen::Target& target,
                        const SymbolValues& limits, const CompiledKernel& favourite, size_t count);
/// The position that is stored under such a key, if it is one.
std::optional<size_t> parseChoice(const std::optional<importers::FileBytes>& stored, size_t count);

/// Analyses `program`, and leaves it to be loaded.
CompiledKernel describeProgram(const FusedModel& model, int kernel, codegen::Program program,
                               const codegen::Target& target);

/// Writes a program for every kernel, in parallel. This needs no device.
WrittenBucket writeBucket(const FusedModel& model, const codegen::Target& target,
                          const SymbolValues& limits, const Settings& settings);

/// Has the loader set each kernel's function, and compiles those that it does not find.
void loadPrograms(Loader& loader, std::span<CompiledKernel* const> kernels,
                  Loader::Compilation compilation = {});

}  // namespace smalti::internal::engine
