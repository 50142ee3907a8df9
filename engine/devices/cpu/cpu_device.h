#pragma once

#include "engine/devices/common/device.h"

namespace smalti::internal::engine {

/// A run with less Launch::work to share than this, some 60 us of one core, takes no lock and wakes
/// no thread: sharing 28 us among 16 threads made it 43.
constexpr int64_t leastWakingWork = 6 << 20;

/// This machine's CPU. Zero `threads` takes one for each core that the process may use.
std::shared_ptr<const Device> openCpu(int threads = 0);

/// The same, running code made for `target`, whose instructions this machine must have. Zero
/// `threads` takes the target's.
std::shared_ptr<const Device> openCpu(const codegen::Target& target, int threads = 0);

}  // namespace smalti::internal::engine
