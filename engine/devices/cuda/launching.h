#pragma once

// From the back end's code to its launch. Assembling and loading need a current context.

#include "engine/devices/cuda/driver.h"

namespace smalti::internal::engine::cuda {

struct LoadedKernel : Function {
  Owned<CUmodule> module;
  CUfunction function = nullptr;
  std::string advice;

  std::string warning() const override { return advice; }
};

/// A cubin, where the driver can give us one to cache; otherwise `code` itself, which the driver
/// compiles as it loads it and keeps in a cache of its own. `soleModel` is NvidiaGpu::soleModelOf.
CompiledCode assemble(std::string code, std::optional<int> soleModel);

/// `code` is what `assemble` gave.
std::shared_ptr<const Function> loadKernel(const Context& context, std::string_view code,
                                           const std::string& name, int64_t sharedBytes);

/// Writes the descriptor of a view that starts at `address`. Allocates nothing.
void encodeTensorMap(CUtensorMap& descriptor, const BoundTensorMap& map, uint64_t address);

/// A stream whose recordings are CUDA graphs. With `dependentLaunch`, the edges along each of a
/// recording's streams are programmatic.
std::unique_ptr<Queue> createQueue(const Context& context, bool dependentLaunch);

}  // namespace smalti::internal::engine::cuda
