#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Issues each of successive Dots as one group of wgmma instructions. Their operands in registers
/// are all prepared first, so none may be the tile of an earlier one.
void lowerDotsToWarpgroups(Thread& thread, std::span<const Dot> dots);

}  // namespace smalti::internal::codegen
