#pragma once

#include "engine/devices/common/device.h"

namespace smalti::internal::emulator {

/// A device that compiles for `target`, an NVIDIA or AMD GPU, and runs the kernels in the emulator,
/// each launch with a seed of its own. When a kernel breaks a rule, its IR is saved in the
/// temporary folder and the error names the file.
std::shared_ptr<const engine::Device> openEmulatedGpu(const codegen::Target& target);

}  // namespace smalti::internal::emulator
