#pragma once

// The API and the engine both have a Tensor, a Shape and an Error. Code that sees both qualifies
// the engine's, and translates element types and errors with these functions.

#include "ops/types/element_type.h"
#include "smalti/tensor.h"

namespace smalti::internal {
namespace importers {}
namespace codegen {}
namespace engine {}
}  // namespace smalti::internal

namespace smalti {
namespace ops = internal::ops;
namespace importers = internal::importers;
namespace codegen = internal::codegen;
namespace engine = internal::engine;

namespace detail {

/// Throws the exception being handled as a smalti::Error, whose message names `file` if one is
/// given.
[[noreturn]] void rethrowPublicly(const std::filesystem::path& file = {});

ElementType toPublic(ops::ElementType type);
ops::ElementType toEngine(ElementType type);

}  // namespace detail
}  // namespace smalti
