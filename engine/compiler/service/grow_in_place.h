#pragma once

// A growing state is stored with its growing dimension outermost. A longer one then begins with the
// bytes of the shorter, and a graph that only appends to it need only give the new part:
//
//   before   input past [batch,8,p,64]               output concat(past, new) [batch,8,p+n,64]
//   after    input past, stored as [p,batch,8,64]    output new [n,batch,8,64]
//
// The session places that output just after the input's last byte. No kernel knows of the room
// that follows, and none stores to a buffer that it loads.

#include "engine/runtime/state/bindings.h"

namespace smalti::internal::engine {

/// Gives the ports of each growing state the layout and type of its binding. The output's shape is
/// then in the order of the layout. Returns, for each binding, whether its output is only what is
/// appended.
///
/// Where data says how much of its KV cache each sequence fills, that is taken to be all of it,
/// unless the caches are `padded`. Outputs that are added after the model's own check this; nobody
/// reads them.
std::vector<bool> growInPlace(ops::Graph& graph, const StateBindings& bindings, bool padded);

}  // namespace smalti::internal::engine
