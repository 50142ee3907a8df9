#pragma once

#include "engine/devices/common/device.h"

namespace smalti::internal::engine {

/// A device that compiles for `target`, as far as codegen::assembleAhead goes, and can run nothing.
std::shared_ptr<const Device> absentDevice(const codegen::Target& target);

}  // namespace smalti::internal::engine
