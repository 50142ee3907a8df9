#pragma once

/// Marks what libsmalti exports. Everything else in it, LLVM included, is hidden.
#define SMALTI_API __attribute__((visibility("default")))

namespace smalti::detail {
/// The library's way into the classes of this API.
struct Access;
}  // namespace smalti::detail
