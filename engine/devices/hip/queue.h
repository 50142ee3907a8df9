#pragma once

#include "engine/devices/common/device.h"
#include "engine/devices/hip/runtime.h"

namespace smalti::internal::engine::hip {

struct LoadedKernel : Function {
  std::string image;  ///< The runtime may read it for as long as the module is loaded
  std::shared_ptr<OpaqueModule> module;
  Entry entry = nullptr;
};

/// A stream whose recordings launch each kernel again, on streams of their own that fork from it
/// and join it. They are not HIP graphs, whose updates take memory that is never given back.
std::unique_ptr<Queue> createQueue(int ordinal);

}  // namespace smalti::internal::engine::hip
