#include <algorithm>
#include <future>
#include <thread>

#include "ops/reference/primitives.h"

namespace smalti::internal::inline ops {

void inParallel(int64_t count, double cost, const std::function<void(int64_t, int64_t)>& work) {
  constexpr double costPerThread = 3e5;
  static const double cores = std::max(1u, std::thread::hardware_concurrency());
  const int64_t threads =
      std::min(count, static_cast<int64_t>(std::clamp(cost / costPerThread, 1.0, cores)));
  std::vector<std::future<void>> others;
  for (int64_t thread = 1; thread < threads; ++thread) {
    others.push_back(std::async(std::launch::async, std::cref(work), count * thread / threads,
                                count * (thread + 1) / threads));
  }
  if (threads > 0) work(0, count / threads);
  for (std::future<void>& other : others) other.get();
}

}  // namespace smalti::internal::inline ops
