#include "engine/support/parallel.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <fstream>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

namespace smalti::engine {
namespace {

std::vector<int> allowedProcessors() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return {0};
  std::vector<int> processors;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &mask)) processors.push_back(processor);
  }
  return processors;
}

int withinQuota(int threads) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;  // "max" reads as no quota
  return quota > 0 && period > 0 ? std::clamp<int64_t>(quota / period, 1, threads) : threads;
}

}  // namespace

int availableCores() {
  std::set<std::string> cores;
  for (const int processor : allowedProcessors()) {
    std::string siblings = std::to_string(processor);
    std::ifstream(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", processor)) >>
        siblings;
    cores.insert(siblings);
  }
  return withinQuota(static_cast<int>(cores.size()));
}

void parallelFor(size_t count, const std::function<void(size_t)>& body) {
  static const size_t mostThreads = withinQuota(static_cast<int>(allowedProcessors().size()));
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  size_t failed = count;
  const auto work = [&] {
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

}  // namespace smalti::engine
