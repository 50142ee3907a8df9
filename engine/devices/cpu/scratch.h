#pragma once

#include <algorithm>

#include "engine/devices/cpu/host_device.h"

namespace smalti::internal::engine {

/// The same number of bytes for each of some threads, which CPU kernels use as they like. It only
/// grows.
class Scratch {
 public:
  void reserve(std::span<const Launch> launches, int threads) {
    int64_t bytes = 0;
    for (const Launch& launch : launches) bytes = std::max(bytes, alignUp(launch.localBytes));
    if (bytes <= bytesEach_) return;
    memory_ = allocateHost(bytes * threads);
    bytesEach_ = bytes;
  }
  std::byte* of(int thread) const { return memory_.get() + thread * bytesEach_; }

 private:
  Memory memory_;
  int64_t bytesEach_ = -1;
};

}  // namespace smalti::internal::engine
