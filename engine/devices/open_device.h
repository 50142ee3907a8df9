#pragma once

#include "engine/devices/common/device.h"
#include "engine/devices/common/found_gpu.h"

namespace smalti::internal::engine {

/// `name` is "auto", "cpu", or "cuda", "hip" or "opencl", perhaps with ":N". "auto" is the first
/// GPU that can be used, or else the CPU. The name of an NVIDIA or OpenCL device may end with the
/// target whose code it is to run: "cuda@sm_80", "opencl@spirv".
std::shared_ptr<const Device> openDevice(std::string_view name, int cpuThreads,
                                         bool tensorFloat32 = false);

}  // namespace smalti::internal::engine
