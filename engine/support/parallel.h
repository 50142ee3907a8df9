#pragma once

#include <cstddef>
#include <functional>

namespace smalti::engine {

/// The cores that this process may keep busy: those of its affinity mask, with hardware threads of
/// one core counted once, and no more than its container's quota.
int availableCores();

/// Calls `body` for each number below `count`, on threads made for the purpose: this is for
/// compiling, not for running. After an exception no more calls start, and it is thrown again here.
void parallelFor(size_t count, const std::function<void(size_t)>& body);

}  // namespace smalti::engine
