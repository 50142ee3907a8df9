#pragma once

// Tiles that the consumer itself puts into shared memory.

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Adds this thread's part of storing `value`, a tile over two `axes`, in a stage.
void addWrites(Thread& thread, int memory, const Staging& staging, const Exprs& axes,
               const Expr& value, const Distribution& distribution, std::vector<Write>& writes);

/// Computes the next tile of each of `pipelines`, whose steps are bound, into its current stage,
/// where a wgmma may read it.
void fillStages(Thread& thread, const std::vector<int>& pipelines);

}  // namespace smalti::internal::codegen
