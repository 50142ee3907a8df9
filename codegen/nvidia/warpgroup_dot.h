#pragma once

#include "codegen/gpu/thread.h"

namespace smalti::codegen {

/// Issues a Dot as one group of wgmma instructions.
void lowerDotToWarpgroups(Thread& thread, const Dot& dot);

}  // namespace smalti::codegen
