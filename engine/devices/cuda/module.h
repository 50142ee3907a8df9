#pragma once

// From the back end's code to a function that can be launched. Both steps need a current context.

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

}  // namespace smalti::internal::engine::cuda
