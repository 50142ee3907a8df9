#pragma once

#include "engine/runtime/loading/loader.h"

namespace smalti::internal::engine {

/// Why nothing can be compiled for `target` on this machine; empty if it can. Saved code still
/// loads.
std::string obstacleToCompiling(const codegen::Target& target);

/// A loader with the disk cache. That always holds code, and records and weights only for a model
/// that has an OnnxModel::digest.
std::shared_ptr<Loader> makeLoader(std::shared_ptr<const Device> device, Settings settings,
                                   const std::string& modelDigest = {});

}  // namespace smalti::internal::engine
