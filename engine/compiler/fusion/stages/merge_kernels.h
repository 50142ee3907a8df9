#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Joins kernels into kernels of several stages, wherever a template accepts the result, and notes
/// why each other edge between two kernels stays. It knows no template and no operator.
void mergeKernels(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
