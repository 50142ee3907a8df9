#pragma once

#include "engine/devices/device.h"

namespace smalti::engine {

/// This machine's CPU. Zero `threads` takes one for each core that the process may use.
std::shared_ptr<const Device> openCpu(int threads = 0);

/// The same, running code made for `target`, whose instructions this machine must have. Zero
/// `threads` takes the target's.
std::shared_ptr<const Device> openCpu(const codegen::Target& target, int threads = 0);

}  // namespace smalti::engine
