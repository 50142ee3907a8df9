#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Combines in registers, then across lanes by shuffles, then across warps through shared memory.
/// Every thread that holds an element of the result computes the same bits for it.
void lowerReduce(Thread& thread, const ReduceTile& reduce);

}  // namespace smalti::internal::codegen
