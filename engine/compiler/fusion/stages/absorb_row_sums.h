#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Where a kernel only sums the rows that the next one multiplies, as it does once a norm has been
/// folded, the matmul takes those sums on its way.
void absorbRowSums(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
