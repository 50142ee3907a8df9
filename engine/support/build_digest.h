#pragma once

// CMake writes their definitions: see cmake/build_digest.cmake.

namespace smalti::internal::engine {

/// Tells this build of the engine from every other. It is a digest of the sources, so libsmalti and
/// libsmalti-runtime share it, for any architecture.
const char* buildDigest();

/// "0.1.0"
const char* releaseName();

}  // namespace smalti::internal::engine
