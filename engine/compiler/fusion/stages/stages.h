#pragma once

// The passes over a model's kernels. lowerGraph gives their order.

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Sets Buffer::sparsity, where the target has a use for it.
void findSparseWeights(FusedModel& model, const codegen::Target& target);

/// Splits each decode attention's axis of heads into one of KV heads, and one of the query heads
/// that share each, so that a task reads the KV cache once for the whole group.
void groupQueryHeads(FusedModel& model);

/// Flash-decoding: where heads and queries are too few to fill the device, divides the keys among
/// tasks too, and adds a kernel that combines their sums.
void splitKeys(FusedModel& model, const codegen::Target& target);

/// Split-K through memory: where a GEMM has too few tiles to fill a GPU even with the split that
/// its template makes on chip, divides K among a batch of GEMMs, and adds a kernel that sums them.
void splitLongSums(FusedModel& model, const codegen::Target& target);

/// Where a GEMM's last wave of tiles would leave most SMs idle, gives its last rows to a kernel of
/// their own.
void peelLastWaves(FusedModel& model, const codegen::Target& target);

/// Joins kernels into kernels of several stages, wherever a template accepts the result, and notes
/// why each other edge between two kernels stays. It knows no template and no operator.
void mergeKernels(FusedModel& model, const codegen::Target& target);

/// Before a user's kernel that may leave elements unstored, adds kernels that store zero, and the
/// epilogue of zero, everywhere. Otherwise those elements would hold an earlier run's data.
void clearCustomOutputs(FusedModel& model);

}  // namespace smalti::internal::engine
