#include "ops/support/cores.h"

#include <fmt/core.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <set>

namespace smalti::internal::inline ops {
namespace {

namespace fs = std::filesystem;

/// "max", -1 and a missing file all read as no quota.
std::optional<int> quotaOf(const fs::path& group, bool unified) {
  int64_t quota = 0;
  int64_t period = 0;
  if (unified) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return std::clamp<int64_t>(quota / period, 1, INT_MAX);
}

}  // namespace

Processors allowedProcessors() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return {0};
  Processors processors;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &mask)) processors.push_back(processor);
  }
  return processors;
}

void confine(std::thread& thread, const Processors& processors) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int processor : processors) CPU_SET(processor, &mask);
  pthread_setaffinity_np(thread.native_handle(), sizeof mask, &mask);
}

std::optional<int> quotaInCores(const fs::path& root) {
  std::optional<int> tightest;
  // A line is "0::/a/b" in the unified hierarchy, and "4:cpu,cpuacct:/a/b" in the older ones.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // A container may see its own group at the top, whatever the path says.
    const fs::path top = root / "sys/fs/cgroup" / controllers;
    for (fs::path below = fs::path(path).relative_path();; below = below.parent_path()) {
      const std::optional<int> quota = quotaOf(top / below, unified);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (below.empty()) break;
    }
  }
  return tightest;
}

int availableCores() {
  std::set<std::string> cores;
  for (const int processor : allowedProcessors()) {
    std::string siblings = std::to_string(processor);
    std::ifstream(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", processor)) >>
        siblings;
    cores.insert(siblings);
  }
  return std::min(static_cast<int>(cores.size()), quotaInCores().value_or(INT_MAX));
}

}  // namespace smalti::internal::inline ops
