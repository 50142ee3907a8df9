#pragma once

#include "engine/devices/common/device.h"

namespace smalti::internal::engine {

class Scratch;

/// With no defined contents, and aligned as a device's memory is.
Memory allocateHost(int64_t bytes);

/// A device that computes in host memory and on the caller's time. It remains to give it `name`,
/// `target`, `load` and `run`.
class HostDevice : public Device {
 public:
  /// Runs the launches, in order. The calling thread may use `scratch`, which is its queue's.
  virtual void run(std::span<const Launch> launches, Scratch& scratch) const = 0;

  bool usesHostMemory() const override { return true; }
  Memory allocate(int64_t bytes, MemoryKind kind) const override;
  void copy(std::byte* to, const std::byte* from, int64_t bytes) const override;
  std::unique_ptr<Queue> createQueue() const override;
};

}  // namespace smalti::internal::engine
