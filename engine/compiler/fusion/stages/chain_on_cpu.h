#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// On a CPU, gives each depthwise Conv the matmul before it as its prequel, and the pooling after
/// it as its sequel, where that is faster.
void chainOnCpu(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
