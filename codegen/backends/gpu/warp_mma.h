#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Computes successive Dots with the target's MmaInstruction. Their operands in registers are
/// all prepared first, so none may be the tile of an earlier one. `meanwhile` is called once the
/// MMA unit has its first work.
void lowerDotsToWarps(Thread& thread, std::span<const Dot> dots,
                      const std::function<void()>& meanwhile);

}  // namespace smalti::internal::codegen
