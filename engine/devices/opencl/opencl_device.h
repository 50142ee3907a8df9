#pragma once

#include "engine/devices/common/device.h"
#include "engine/devices/common/found_gpu.h"

namespace smalti::internal::engine {

/// The devices of every OpenCL driver, by ordinal, with those that are CPUs last.
std::vector<FoundGpu> listOpenClDevices();

/// Given `target`, which must be one for SPIR-V, it runs that one's code instead of its own.
std::shared_ptr<const Device> openOpenCl(int ordinal,
                                         const std::optional<codegen::Target>& target = {});

}  // namespace smalti::internal::engine
