#pragma once

#include "engine/runtime/executor/tensor_view.h"
#include "engine/runtime/state/bindings.h"
#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

/// Narrows a specialisation to the kind of run that `inputs` are, so that a decoder has three
/// graphs however long its text:
///
///   the first prefill   the KV caches are empty, and that is pinned
///   a decode step       one token follows them; that is pinned, and so is the batch
///   a further prefill   nothing is pinned
///
/// Returns whether the run is a decode step. `declared` are the model's inputs.
bool pinDecode(importers::Specialisation& specialisation, const importers::Declarations& declared,
               const StateBindings& bindings, TensorViews inputs);

}  // namespace smalti::internal::engine
