#pragma once

// How a graph is made to suit the states that grow, which are KV caches.
//
// A growing state is stored with its growing dimension outermost. A longer one then begins with the
// bytes of the shorter, and a graph that only appends to it need only give the new part:
//
//   before   input past [batch,8,p,64]               output concat(past, new) [batch,8,p+n,64]
//   after    input past, stored as [p,batch,8,64]    output new [n,batch,8,64]
//
// The session places that output just after the input's last byte. No kernel knows of the room
// that follows, and none stores to a buffer that it loads.

#include "engine/runtime/executor/tensor_view.h"
#include "engine/runtime/state/bindings.h"
#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

/// Gives the ports of each growing state the layout and type of its binding. The output's shape is
/// then in the order of the layout. Returns, for each binding, whether its output is only what is
/// appended.
///
/// Where data says how much of its KV cache each sequence fills, that is taken to be all of it,
/// unless the caches are `padded`. Outputs that are added after the model's own check this; nobody
/// reads them.
std::vector<bool> growInPlace(ops::Graph& graph, const StateBindings& bindings, bool padded);

/// Narrows a specialisation to the kind of run that `inputs` are, so that a decoder has three
/// graphs however long its text:
///
///   the first prefill   the KV caches are empty, and that is pinned
///   a decode step       one token follows them; that is pinned, and so is the batch
///   a further prefill   nothing is pinned
///
/// Returns whether the run is a decode step. `declared` are the model's inputs, and some state
/// grows.
bool pinDecode(importers::Specialisation& specialisation, const importers::Declarations& declared,
               const StateBindings& bindings, TensorViews inputs);

}  // namespace smalti::internal::engine
