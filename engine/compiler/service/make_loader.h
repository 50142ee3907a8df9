#pragma once

#include "engine/runtime/loading/loader.h"

namespace smalti::internal::engine {

/// Why nothing can be compiled for `target` on this machine; empty if it can. Saved code still
/// loads.
std::string obstacleToCompiling(const codegen::Target& target);

/// Throws unless a graph can be compiled for `target` with these settings.
void checkSettings(const Settings& settings, const codegen::Target& target);

/// A loader with the disk cache. That always holds code, and records and weights only for a model
/// that has an OnnxModel::digest.
std::shared_ptr<Loader> makeLoader(std::shared_ptr<const Device> device, Settings settings,
                                   const std::string& modelDigest = {});

/// The key of a model's records. `use` spells all else that they depend on. It is empty if they are
/// not to be kept, as when something other than the cost model chooses kernels.
std::string modelKeyOf(const Loader& loader, const std::string& modelDigest, std::string_view use);

}  // namespace smalti::internal::engine
