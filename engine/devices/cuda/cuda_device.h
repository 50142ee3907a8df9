#pragma once

#include "engine/devices/device.h"

namespace smalti::engine {

/// A line about each NVIDIA GPU, by ordinal; none where there is no driver.
std::vector<std::string> listCudaDevices();

/// Shares the GPU's primary context with the rest of the process. With the name of a `target`, it
/// runs that one's code, which must be for no later a card.
std::shared_ptr<const Device> openCuda(int ordinal, std::string_view target = {},
                                       bool tensorFloat32 = false);

}  // namespace smalti::engine
