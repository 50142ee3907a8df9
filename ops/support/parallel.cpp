#include "ops/support/parallel.h"

#include <algorithm>
#include <climits>
#include <exception>

#include "ops/support/fork.h"
#include "ops/support/thread_limit.h"
#include "ops/support/thread_pool.h"

namespace smalti::internal::inline ops {
namespace {

size_t mostThreads() {
  static const size_t most =
      std::min<size_t>(allowedProcessors().size(), quotaInCores().value_or(INT_MAX));
  return std::min<size_t>(most, ThreadLimit::current());
}

}  // namespace

void parallelFor(size_t count, const std::function<void(size_t)>& body) {
  const ForkDelay delay;
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  size_t failed = count;
  const int threads = static_cast<int>(std::clamp<size_t>(count, 1, mostThreads()));
  const int limitOfEach = ThreadLimit::current() / threads;  // For a parallelFor in `body`
  // Items differ too much in length to be shared out in advance, so each thread takes the next.
  const auto work = [&] {
    const ForkDelay helpersOwn;  // So that a driver's fork in `body` does not wait for us
    const ThreadLimit limit(limitOfEach);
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
  if (threads > 1) {
    ThreadPool(threads).run(threads, [&](int, int64_t, int64_t) { work(); });
  } else {
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

void inParallel(int64_t count, double cost, const std::function<void(int64_t, int64_t)>& work) {
  constexpr double costPerThread = 3e5;
  const auto worth = std::clamp(cost / costPerThread, 1.0, static_cast<double>(mostThreads()));
  const int64_t parts = std::min(count, static_cast<int64_t>(worth));
  if (parts == 1) return work(0, count);
  parallelFor(parts, [&](int64_t part) { work(count * part / parts, count * (part + 1) / parts); });
}

}  // namespace smalti::internal::inline ops
