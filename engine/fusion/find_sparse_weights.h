#pragma once

#include "engine/fusion/lower_graph.h"

namespace smalti::engine {

/// Sets Kernel::sparse, where the target has a use for it.
void findSparseWeights(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::engine
