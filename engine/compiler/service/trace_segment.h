#pragma once

#include "engine/compiler/service/experience.h"

namespace smalti::internal::engine {

/// Traces a script from the Compute at `start`, as a run with these `operands` would go, and stops
/// where the host must read what the graph computes. `outputs` are the model's. The segment is not
/// yet compiled.
Segment traceSegment(const Script& script, const Declarations& outputs, int start,
                     Operands& operands, Experience& experience);

/// A slot's elements, in a tensor that outlives the run.
Tensor lastingCopyOf(Operands& operands, SlotId slot);

/// The elements of a constant slot.
Datum constantOf(const Script& script, SlotId slot);

}  // namespace smalti::internal::engine
