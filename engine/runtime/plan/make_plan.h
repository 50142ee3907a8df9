#pragma once

#include "codegen/target/target.h"
#include "engine/runtime/plan/fusion.h"
#include "engine/runtime/plan/plan.h"

namespace smalti::internal::engine {

/// A verified plan at the sizes `symbols`. `blocks` has each kernel's Geometry::blocks; a kernel
/// with none gets no step.
Plan makePlan(const Fusion& fusion, const codegen::Target& target, const SymbolValues& symbols,
              const Exprs& blocks, int mostStreams);

}  // namespace smalti::internal::engine
