#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Makes a kernel the Sequel of the matmul just before it, where that saves memory traffic or a
/// launch: a second matmul, or the pooling of a depthwise convolution.
void chainKernels(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
