#include "engine/devices/cpu/host_device.h"

#include <chrono>
#include <cstring>

#include "engine/devices/cpu/scratch.h"
#include "ops/support/memory.h"

namespace smalti::internal::engine {
namespace {

class HostRecording : public Recording {
 public:
  HostRecording(const HostDevice& device, std::span<const Launch> launches,
                std::shared_ptr<Scratch> scratch)
      : device_(device),
        launches_(launches.begin(), launches.end()),
        scratch_(std::move(scratch)) {}

  void rebind(int position, const Launch& launch) override { launches_[position] = launch; }
  void replay() override { device_.run(launches_, *scratch_); }

 private:
  const HostDevice& device_;
  std::vector<Launch> launches_;
  std::shared_ptr<Scratch> scratch_;
};

class HostQueue : public Queue {
 public:
  explicit HostQueue(const HostDevice& device) : device_(device) {}

  std::unique_ptr<Recording> record(std::span<const Launch> launches, bool) override {
    std::shared_ptr<Scratch> scratch = scratch_.lock();
    if (!scratch) scratch_ = scratch = std::make_shared<Scratch>();
    return std::make_unique<HostRecording>(device_, launches, std::move(scratch));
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
  std::weak_ptr<Scratch> scratch_;  ///< Its recordings share it, and it goes with the last of them
};

}  // namespace

Memory allocateHost(int64_t bytes) { return allocateBytes(bytes, memoryAlignment); }

Memory HostDevice::allocate(int64_t bytes, MemoryKind) const { return allocateHost(bytes); }

void HostDevice::copy(std::byte* to, const std::byte* from, int64_t bytes) const {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

std::unique_ptr<Queue> HostDevice::createQueue() const {
  return std::make_unique<HostQueue>(*this);
}

}  // namespace smalti::internal::engine
