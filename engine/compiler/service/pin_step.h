#pragma once

#include "engine/runtime/executor/tensor_view.h"
#include "engine/runtime/state/bindings.h"

namespace smalti::internal::engine {

/// Narrows a specialisation to the kind of run that `inputs` are, so that a decoder has three
/// graphs however long its text:
///
///   the prompt         the caches are empty, and that is pinned
///   a step             one token follows a cache; that is pinned, and so is the batch
///   a further prompt   nothing is pinned
///
/// Returns whether the run is a step. `declared` are the model's inputs.
bool pinStep(importers::Specialisation& specialisation, const importers::Declarations& declared,
             const StateBindings& bindings, TensorViews inputs);

}  // namespace smalti::internal::engine
