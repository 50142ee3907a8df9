#pragma once

#include <cstddef>
#include <functional>

#include "engine/support/cores.h"

namespace smalti::internal::engine {

/// Calls `body` for each number below `count`, on threads made for the purpose: this is for
/// compiling, not for running. After an exception no more calls start, and it is thrown again here.
/// A fork waits for it.
void parallelFor(size_t count, const std::function<void(size_t)>& body);

}  // namespace smalti::internal::engine
