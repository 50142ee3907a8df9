#pragma once

#include "engine/devices/common/device.h"
#include "engine/devices/common/found_gpu.h"

namespace smalti::internal::engine {

/// Each AMD GPU, by ordinal; none where there is no runtime. Throws if there is one that fails.
std::vector<FoundGpu> listHipDevices();

std::shared_ptr<const Device> openHip(int ordinal, bool tensorFloat32 = false);

}  // namespace smalti::internal::engine
