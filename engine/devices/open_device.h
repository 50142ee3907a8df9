#pragma once

#include "engine/devices/common/device.h"
#include "engine/devices/common/gpus.h"

namespace smalti::internal::engine {

/// `name` is "auto", "cpu", or "cuda", "hip" or "opencl", perhaps with ":N". "auto" is the first
/// GPU that can be used, or else the CPU. The name of an NVIDIA or OpenCL device may end with the
/// target whose code it is to run: "cuda@sm_80", "opencl@spirv".
std::shared_ptr<const Device> openDevice(std::string_view name, int cpuThreads,
                                         bool tensorFloat32 = false);

/// By their names for openDevice: NVIDIA's, then AMD's, then OpenCL's. A driver that is installed
/// and fails counts as one GPU, with that obstacle.
///
/// The children of a process that has started CUDA cannot use it. Without `mayStartCuda`, NVML
/// describes NVIDIA's GPUs until then. If it finds one to use, OpenCL's are left out, since that
/// loader starts every vendor's driver.
std::vector<std::pair<std::string, FoundGpu>> listGpus(bool mayStartCuda);

struct FirstGpu {
  std::shared_ptr<const Device> device;  ///< Null if none can be opened
  std::vector<std::string> passedOver;   ///< For each GPU before it, its name and why
};

/// Tries them in that order, and starts no driver after the one that serves.
FirstGpu openFirstGpu(bool tensorFloat32);

}  // namespace smalti::internal::engine
