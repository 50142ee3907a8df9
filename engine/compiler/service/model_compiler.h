#pragma once

#include "engine/compiler/service/specialiser.h"
#include "engine/runtime/loading/loaded_model.h"

namespace smalti::internal::engine {

/// Takes what the stores have of the model, and otherwise traces and compiles what the inputs'
/// declarations allow. Give it the only copy of `model`, and weights that it needs no more are
/// freed as it packs them. Unless it `mayCompileAhead`, each bucket waits for a run that needs it.
std::shared_ptr<const LoadedModel> loadModel(importers::OnnxModel model,
                                             const Specialisation& limits,
                                             std::shared_ptr<const Device> device,
                                             Settings settings, const StateNames& states = {},
                                             bool mayCompileAhead = true);

/// The same for a graph, which it cannot specialise.
std::shared_ptr<const LoadedModel> loadModel(Graph graph, std::shared_ptr<const Device> device,
                                             Settings settings = {});

}  // namespace smalti::internal::engine
