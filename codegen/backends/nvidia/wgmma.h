#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Issues each Dot as one group of wgmma instructions.
std::unique_ptr<MmaLowering> createWgmma(Thread& thread);

}  // namespace smalti::internal::codegen
