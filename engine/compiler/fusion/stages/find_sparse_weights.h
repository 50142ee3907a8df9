#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Sets Buffer::sparsity, where the target has a use for it.
void findSparseWeights(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
