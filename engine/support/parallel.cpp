#include "engine/support/parallel.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "ops/support/fork.h"

namespace smalti::internal::engine {

void parallelFor(size_t count, const std::function<void(size_t)>& body) {
  const ops::ForkDelay delay;
  static const size_t mostThreads =
      std::min<size_t>(allowedProcessors().size(), quotaInCores().value_or(INT_MAX));
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  size_t failed = count;
  const auto work = [&] {
    const ops::ForkDelay helpersOwn;  // So that a driver's fork in `body` does not wait for us
    for (size_t item = next++; item < count; item = next++) {
      try {
        body(item);
      } catch (...) {
        next = count;
        // Every lower item has started, so to keep the lowest gives the same error every time.
        const std::scoped_lock lock(mutex);
        if (item < failed) failure = std::current_exception();
        failed = std::min(failed, item);
      }
    }
  };
  {
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < std::min(count, mostThreads)) helpers.emplace_back(work);
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace smalti::internal::engine
