#pragma once

#include "engine/runtime/executor/tensor_view.h"
#include "engine/runtime/state/bindings.h"

namespace smalti::internal::engine {

/// The limits of each dimension, by input name.
using ShapeLimits = std::map<std::string, std::vector<Bounds>>;

/// Narrows `shapes` to the kind of run that `inputs` are, so that a decoder has few graphs
/// however long its text and however large its batch:
///
///   the first prefill   the KV caches are empty, and that is pinned
///   a decode step       one token follows them; that is pinned, and so are the caches' other sizes
///   a further prefill   nothing is pinned
///
/// In a decode step a batch of several sequences stays a symbol. Returns whether the run is one.
/// `declared` are the model's inputs, and some state is a KV cache.
bool pinDecode(ShapeLimits& shapes, const importers::Declarations& declared,
               const StateBindings& bindings, TensorViews inputs);

}  // namespace smalti::internal::engine
