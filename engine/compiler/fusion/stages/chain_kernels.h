#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::engine {

/// Makes a kernel the Sequel of the product just before it, where that saves memory traffic or a
/// launch: a second product, or the pooling of a depthwise convolution.
void chainKernels(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::engine
