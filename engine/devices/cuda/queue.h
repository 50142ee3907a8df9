#pragma once

#include "engine/devices/cuda/driver.h"

namespace smalti::internal::engine::cuda {

/// A stream whose recordings are CUDA graphs. With `dependentLaunch`, the edges along each of a
/// recording's streams are programmatic.
std::unique_ptr<Queue> createQueue(const Context& context, bool dependentLaunch);

}  // namespace smalti::internal::engine::cuda
