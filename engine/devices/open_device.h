#pragma once

#include "engine/devices/device.h"

namespace smalti::engine {

/// `name` is "auto", "cpu", "cuda" or "cuda:N". "auto" is the first GPU, or else the CPU.
/// An NVIDIA GPU's name may end with the target whose code it is to run: "cuda@sm_80".
std::shared_ptr<const Device> openDevice(std::string_view name, int cpuThreads,
                                         bool tensorFloat32 = false);

}  // namespace smalti::engine
