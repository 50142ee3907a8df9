#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Makes a shallow matmul the prequel of the depthwise convolution or the pooling that alone reads
/// it. Storing such a matmul's results and loading them again would take longer than computing
/// them.
void keepProductsOnChip(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
