#pragma once

#include "engine/devices/common/device.h"
#include "engine/devices/common/found_gpu.h"

namespace smalti::internal::engine {

/// Each NVIDIA GPU, by ordinal; none where there is no driver. Throws if there is one that fails.
std::vector<FoundGpu> listCudaDevices();
/// The same from NVML. Gives nothing if that cannot tell, or if listCudaDevices would do no harm,
/// since CUDA has been started or cannot be.
std::optional<std::vector<FoundGpu>> listCudaDevicesWithoutStarting();

/// Shares the GPU's primary context with the rest of the process. With the name of a `target`, it
/// runs that one's code, which must be for no later a card.
std::shared_ptr<const Device> openCuda(int ordinal, std::string_view target = {},
                                       bool tensorFloat32 = false);

}  // namespace smalti::internal::engine
