#pragma once

#include "engine/devices/common/device.h"

namespace smalti::internal::engine {

/// A device that compiles for `target` and can run nothing. For NVIDIA it makes cubins if `ptxas`
/// is on the PATH and knows the target, and PTX otherwise.
std::shared_ptr<const Device> absentDevice(const codegen::Target& target);

}  // namespace smalti::internal::engine
