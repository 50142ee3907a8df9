#pragma once

#include "engine/compiler/fusion/lower_graph.h"
#include "engine/runtime/plan/plan.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::engine {

/// A verified plan at the sizes `symbols`. `blocks` has each kernel's Geometry::blocks; a kernel
/// with none gets no step.
Plan makePlan(const FusedModel& model, const codegen::Target& target, const SymbolValues& symbols,
              const Exprs& blocks, int mostStreams);

}  // namespace smalti::internal::engine
