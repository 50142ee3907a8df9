#pragma once

#include "codegen/templates/common/templates.h"
#include "codegen/tile/builder.h"

namespace smalti::internal::codegen::cpu {

/// Writes, as part of a task of `b`, all of an Attention that has no batch axes. The extents of its
/// queries and keys may be bounded values that the task has computed.
void attendInTiles(Builder& b, const Problem& problem);

}  // namespace smalti::internal::codegen::cpu
