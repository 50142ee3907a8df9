#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// For a cluster whose ranks share one block. Each thread leaves its sums in shared memory, and
/// adds up its own share of its twins', in the order of their ranks.
void lowerSumInBlock(Thread& thread, const SumAcrossCluster& sum);

}  // namespace smalti::internal::codegen
