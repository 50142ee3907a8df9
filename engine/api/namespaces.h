#pragma once

// The API and the engine both have a Tensor, a Shape and an Error. Code that sees both qualifies
// the engine's.

namespace smalti::internal {
inline namespace ops {}
namespace importers {}
namespace codegen {}
namespace engine {}
}  // namespace smalti::internal

namespace smalti {
namespace ops = internal::ops;
namespace importers = internal::importers;
namespace codegen = internal::codegen;
namespace engine = internal::engine;
}  // namespace smalti
