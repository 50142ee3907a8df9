#pragma once

#include "engine/compiler/paging/find_append.h"
#include "engine/runtime/state/bindings.h"

namespace smalti::internal::engine {

/// Adds to `placer` an output that is a KV cache as `binding` stores it, after `append`. It stores
/// only what changes: the new part, which is `fresh` in the same layout, and any zeros after that.
/// `start` is an Index over the axes of the cache, whose past has `length` positions.
void addPlacement(Graph& placer, const Append& append, const StateBinding& binding, ValueId fresh,
                  const Expr& start, const Expr& length);

}  // namespace smalti::internal::engine
