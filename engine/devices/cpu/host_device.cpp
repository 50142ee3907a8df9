#include "engine/devices/cpu/host_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

class HostRecording : public Recording {
 public:
  HostRecording(const HostDevice& device, std::span<const Launch> launches)
      : device_(device), launches_(launches.begin(), launches.end()) {}

  void rebind(int position, const Launch& launch) override { launches_[position] = launch; }
  void replay() override { device_.run(launches_); }

 private:
  const HostDevice& device_;
  std::vector<Launch> launches_;
};

class HostQueue : public Queue {
 public:
  explicit HostQueue(const HostDevice& device) : device_(device) {}

  std::unique_ptr<Recording> record(std::span<const Launch> launches, bool) override {
    return std::make_unique<HostRecording>(device_, launches);
  }
  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    device_.copy(to, from, bytes);
  }
  void divert(ForeignStream, const std::function<void()>& work) override { work(); }
  double time(const std::function<void()>& work) override {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  void follow(Queue&) override {}
  void mark(size_t) override {}
  void await(size_t) override {}
  void finish() override {}

 private:
  const HostDevice& device_;
};

}  // namespace

Memory allocateHost(int64_t bytes) {
  // Weights and arenas are streamed through whole, so they want few TLB entries.
  constexpr int64_t hugePage = 2 << 20;
  const bool huge = bytes >= hugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? hugePage : memoryAlignment, std::max<int64_t>(bytes, 1)) != 0) {
    ops::internalError("out of memory: cannot allocate {} bytes", bytes);
  }
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);  // Only a hint
  return {static_cast<std::byte*>(data), std::free};
}

Memory HostDevice::allocate(int64_t bytes, MemoryKind) const { return allocateHost(bytes); }

void HostDevice::copy(std::byte* to, const std::byte* from, int64_t bytes) const {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

std::unique_ptr<Queue> HostDevice::createQueue() const {
  return std::make_unique<HostQueue>(*this);
}

}  // namespace smalti::internal::engine
