#pragma once

// How the attention of a decode step is divided into tasks.

#include "engine/compiler/fusion/lower_graph.h"

namespace smalti::internal::engine {

/// Splits each decode attention's axis of heads into one of KV heads, and one of the query heads
/// that share each, so that a task reads the KV cache once for the whole group.
void groupQueryHeads(FusedModel& model);

/// Flash-decoding: where heads are too few to fill the device, divides the keys among tasks too,
/// and adds a kernel that combines their sums.
void splitKeys(FusedModel& model, const codegen::Target& target);

}  // namespace smalti::internal::engine
