#pragma once

// How a session's graph is made to renew its KV caches without copying them.
//
// A growing cache is stored with its growing dimension outermost. A longer one then begins with the
// bytes of the shorter, and a graph that appends to it need only give the new part:
//
//   before   input past [batch,8,p,64]               output concat(past, new) [batch,8,p+n,64]
//   after    input past, stored as [p,batch,8,64]    output new [n,batch,8,64]
//
// The session puts that output just after the input's last byte. No kernel knows of the room that
// follows, and none stores to a buffer that it loads.
//
// Where data says at which position each sequence's new part starts, the graph gives those starts
// too, and its attention is right for any. A second graph, the placer, then moves the new parts to
// their starts. So the first graph changes no cached position, and may fail or be repeated.

#include "engine/compiler/passes/passes.h"
#include "engine/runtime/state/bindings.h"

namespace smalti::internal::engine {

/// As GraphTraits has them.
struct InPlace {
  std::vector<Renewal> renewals;
  std::optional<Graph> placer;
};

/// Gives the ports of each state the layout and type of its binding. An output's shape is then in
/// the order of the layout.
InPlace appendInPlace(Graph& graph, const StateBindings& bindings, const Arithmetic& arithmetic);

/// Whether any state is a KV cache whose new positions go at a start from data.
bool hasStartFromData(const Graph& graph, const StateBindings& bindings);

}  // namespace smalti::internal::engine
