#pragma once

// Streams and Dots with no special hardware: the crew fills shared memory and multiplies out of it.

#include "codegen/gpu/thread.h"

namespace smalti::codegen {

/// Computes the next tile of each of `streams`, whose steps are bound, into its current stage,
/// where a wgmma may read it.
void fillStages(Thread& thread, const std::vector<int>& streams);

void lowerDotToMultiplyAdds(Thread& thread, const Dot& dot);

}  // namespace smalti::codegen
