#pragma once

#include "engine/devices/device.h"

namespace smalti::engine {

/// A line about each NVIDIA GPU, by ordinal; none where there is no driver.
std::vector<std::string> listCudaDevices();

/// Shares the GPU's primary context with the rest of the process.
std::shared_ptr<const Device> openCuda(int ordinal);

}  // namespace smalti::engine
