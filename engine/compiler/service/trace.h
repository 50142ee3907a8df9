#pragma once

#include "engine/runtime/segments/segment.h"

namespace smalti::internal::engine {

/// Follows a script from the Compute at `start`, as a run with these `slots` would, and builds a
/// graph instead of computing. It goes through the branches that it can decide, short loops and
/// short sequences, and stops where the host must read what the graph computes. The segment
/// is not yet compiled.
Segment trace(const Script& script, int start, const Contents& slots, const Workspace& workspace,
              Experience& experience);

/// The elements of a constant slot.
Datum constantOf(const Script& script, SlotId slot);

}  // namespace smalti::internal::engine
