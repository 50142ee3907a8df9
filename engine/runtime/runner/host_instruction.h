#pragma once

#include "engine/runtime/runner/slots.h"

namespace smalti::internal::engine {

/// Does the instruction at `position`, which is no Compute, and gives the position of the next.
int runOnHost(const ModelOutline& model, int position, Slots& slots, Workspace& workspace);

}  // namespace smalti::internal::engine
