#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Each thread sends the shares of the other blocks to its twin there, through distributed shared
/// memory, and adds what its twins sent it, in a fixed order.
void lowerClusterSum(Thread& thread, const SumAcrossCluster& sum);

}  // namespace smalti::internal::codegen
