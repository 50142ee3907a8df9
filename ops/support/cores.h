#pragma once

// How much of the machine this process may use.

#include <filesystem>
#include <optional>
#include <thread>
#include <vector>

namespace smalti::internal::inline ops {

/// The system's numbers for hardware threads, in increasing order.
using Processors = std::vector<int>;

/// The calling thread's affinity mask.
Processors allowedProcessors();
/// Sets another thread's, if the system lets it.
void confine(std::thread& thread, const Processors& processors);

/// The tightest CPU quota, in whole cores and at least one, of the process's control groups and
/// their ancestors, in either version of Linux's interface. `root` is where /proc and /sys are.
std::optional<int> quotaInCores(const std::filesystem::path& root = "/");

/// The cores that this thread's work may keep busy: those of its affinity mask, with hardware
/// threads of one core counted once, and no more than the quota.
int availableCores();

}  // namespace smalti::internal::inline ops
