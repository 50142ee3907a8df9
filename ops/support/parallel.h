#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace smalti::internal::inline ops {

/// Calls `body` for each number below `count`, on a ThreadPool made for the purpose: this is for
/// compiling, whose long jobs must not hold the pools that run kernels. After an exception no more
/// calls start, and it is thrown again here. A fork waits for it.
void parallelFor(size_t count, const std::function<void(size_t)>& body);

/// Calls `work` on ranges that cover [0, count): from several threads if `cost`, the total in
/// nanoseconds or so, repays starting them.
void inParallel(int64_t count, double cost, const std::function<void(int64_t, int64_t)>& work);

}  // namespace smalti::internal::inline ops
