#pragma once

#include "engine/compiler/fusion/lower_graph.h"
#include "engine/runtime/plan/fusion.h"

namespace smalti::internal::engine {

/// As KernelOutline has it.
bool multiplies(const codegen::Stage& stage);

KernelOutline outlineOf(const codegen::Kernel& kernel);
Fusion outlineOf(const FusedModel& model);

}  // namespace smalti::internal::engine
