#pragma once

#include "engine/devices/device.h"

namespace smalti::engine {

/// `name` is "auto", "cpu", "cuda" or "cuda:N". "auto" is the first GPU, or else the CPU.
std::shared_ptr<const Device> openDevice(std::string_view name, int cpuThreads);

}  // namespace smalti::engine
