#pragma once

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Before a user's kernel that may leave elements unstored, adds kernels that store zero, and the
/// epilogue of zero, everywhere. Otherwise those elements would hold an earlier run's data.
void clearCustomOutputs(FusedModel& model);

}  // namespace smalti::internal::engine
