#pragma once

#include "engine/compiler/saved/source.h"

namespace smalti::internal::engine {

/// A device that compiles for `target`, as far as codegen::assembleAhead goes, and can run nothing.
std::shared_ptr<const Device> absentDevice(const codegen::Target& target);

/// Throws unless a saved engine may have that name.
void checkEngineName(const std::filesystem::path& path);

/// Each target is as targetNamed takes it, or "native" for the source's device. `compile` is given
/// the source as it is for each, and all that it then compiles is saved. With Settings::tune, so
/// are the choices in the disk cache.
void saveEngine(const Source& source, const std::vector<std::string>& targets, bool packWeights,
                const std::filesystem::path& path, const std::function<void(Source)>& compile);

}  // namespace smalti::internal::engine
