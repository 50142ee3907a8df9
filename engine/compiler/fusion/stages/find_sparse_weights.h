#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Sets Kernel::sparse, where the target has a use for it. On a CPU, marks a convolution by pruned
/// filters as exact, which keeps it from Winograd's algorithm.
void findSparseWeights(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
