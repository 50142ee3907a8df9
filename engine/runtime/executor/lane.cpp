#include "engine/runtime/executor/lane.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "codegen/kernel/kernel.h"
#include "engine/devices/cpu/shared_pools.h"
#include "ops/support/thread_limit.h"

namespace smalti::internal::engine {
namespace {

/// About eight to a tensor, so that little is left to do once the slower side ends.
int64_t pieceOf(int64_t bytes) {
  return std::clamp<int64_t>(alignUp(bytes / 8), 256 << 10, 4 << 20);
}

/// Copies host memory on several cores: one moved 5 GB/s beside an H100 whose link takes ten times
/// that.
class HostCopier {
 public:
  /// Gets help if `total` bytes are worth waking threads for, and cores are free.
  HostCopier(std::shared_ptr<SharedPools>& pools, int64_t total) {
    constexpr int64_t leastShared = 1 << 20;
    if (total < leastShared) return;
    const int mostThreads = std::min(ThreadLimit::current(), 8);
    if (mostThreads == 1) return;
    if (!pools) pools = SharedPools::ofThisThread();
    turn_.emplace(*pools, std::min(pools->cores(), mostThreads), std::try_to_lock);
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) {
    constexpr int64_t task = 32 << 10;
    const auto body = [=](int, int64_t begin, int64_t end) {
      const int64_t start = begin * task;
      std::memcpy(to + start, from + start, std::min(end * task, bytes) - start);
    };
    const int64_t tasks = (bytes + task - 1) / task;
    turn_ && *turn_ ? turn_->shared().pool.run(tasks, body) : body(0, 0, tasks);
  }

 private:
  std::optional<SharedPools::Turn> turn_;
};

}  // namespace

bool suitsKernels(const std::byte* address) {
  return address != nullptr && reinterpret_cast<uintptr_t>(address) % codegen::bufferAlignment == 0;
}

std::byte* Reserve::atLeast(int64_t bytes, const Device& device, MemoryKind kind, Queue& user) {
  if (bytes > bytes_) {
    // What has grown once, such as a decoder's mask, is likely to go on.
    const int64_t room = alignUp(memory_ ? bytes + std::min<int64_t>(bytes, 1 << 20) : bytes);
    if (memory_) user.finish();
    *this = {};
    memory_ = device.allocate(std::max(room, memoryAlignment), kind);
    bytes_ = room;
  }
  return data();
}

Lane::Lane(const Device& device, Queue& compute, bool overlaps)
    : device_(device),
      compute_(compute),
      ownQueue_(overlaps ? device.createQueue() : nullptr),
      transfers_(overlaps ? *ownQueue_ : compute),
      reachesPinned_(device.isIntegrated()),
      reachesPageable_(device.reachesHostMemory()) {}

bool Lane::isResident(const TensorView& tensor) const {
  return tensor.onDevice || (tensor.pinned ? reachesPinned_ : reachesPageable_);
}

bool Lane::goesInParcel(const TensorView& input) const {
  constexpr int64_t largest = 32 << 10;
  return !isResident(input) && !input.pinned && input.bytes() <= largest;
}

void Lane::sendParcel(TensorViews inputs, std::span<std::byte*> places) {
  int64_t total = 0;
  for (size_t port = 0; port < inputs.size(); ++port) {
    if (!goesInParcel(inputs[port])) continue;
    const auto needed = std::bit_ceil<uint64_t>(std::max(inputs[port].bytes(), memoryAlignment));
    total += inputs_[port].parcelBytes = std::max<int64_t>(inputs_[port].parcelBytes, needed);
  }
  if (total == 0) return;
  std::byte* pinned = parcel_.pinned.atLeast(total, device_, MemoryKind::Pinned, transfers_);
  std::byte* device = parcel_.device.atLeast(total, device_, MemoryKind::Device, transfers_);
  int64_t offset = 0, used = 0;
  for (size_t port = 0; port < inputs.size(); ++port) {
    if (!goesInParcel(inputs[port])) continue;
    std::copy_n(inputs[port].data, inputs[port].bytes(), pinned + offset);
    places[port] = device + offset;
    used = offset + inputs[port].bytes();
    offset += inputs_[port].parcelBytes;
  }
  if (used > 0) transfers_.copy(device, pinned, used);
}

std::byte* Lane::placeFor(Staging& staging, const TensorView& tensor, bool mustStage) {
  const int64_t bytes = tensor.bytes();
  if (isResident(tensor) && suitsKernels(tensor.data) && bytes > 0 && !mustStage)
    return tensor.data;
  if (!isResident(tensor) && !tensor.pinned) {
    staging.pinned.atLeast(bytes, device_, MemoryKind::Pinned, transfers_);
  }
  return staging.device.atLeast(bytes, device_, MemoryKind::Device, transfers_);
}

void Lane::upload(const Staging& staging, const TensorView& input) {
  const int64_t bytes = input.bytes();
  if (isResident(input) || input.pinned) {
    (isResident(input) ? compute_ : transfers_).copy(staging.device.data(), input.data, bytes);
    return;
  }
  HostCopier copier(copiers_, bytes);
  for (int64_t offset = 0; offset < bytes; offset += pieceOf(bytes)) {
    const int64_t size = std::min(pieceOf(bytes), bytes - offset);
    copier.copy(staging.pinned.data() + offset, input.data + offset, size);
    transfers_.copy(staging.device.data() + offset, staging.pinned.data() + offset, size);
  }
}

void Lane::download(const Staging& staging, const TensorView& output) {
  const int64_t bytes = output.bytes();
  const int64_t piece = output.pinned ? bytes : pieceOf(bytes);
  for (int64_t offset = 0; offset < bytes; offset += piece) {
    const int64_t size = std::min(piece, bytes - offset);
    std::byte* landing = (output.pinned ? output.data : staging.pinned.data()) + offset;
    transfers_.copy(landing, staging.device.data() + offset, size);
    if (!output.pinned) transfers_.mark(arrivals_.size());
    arrivals_.push_back({output.data + offset, output.pinned ? nullptr : landing, size});
  }
}

void Lane::bringIn(TensorViews inputs, std::span<std::byte*> places) {
  inputs_.resize(inputs.size());
  sendParcel(inputs, places);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (goesInParcel(inputs[i])) continue;
    places[i] = placeFor(inputs_[i], inputs[i], false);
    if (places[i] != inputs[i].data) upload(inputs_[i], inputs[i]);
  }
  if (ownQueue_) compute_.follow(transfers_);
}

void Lane::placeOutputs(TensorViews inputs, TensorViews outputs, std::span<std::byte*> places) {
  if (outputs_.size() < outputs.size()) outputs_.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i)
    places[i] = placeFor(outputs_[i], outputs[i], outputs[i].overlapsAny(inputs));
}

void Lane::sendOut(TensorViews outputs, std::span<std::byte* const> places) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!isResident(outputs[i]) || places[i] == outputs[i].data) continue;
    compute_.copy(outputs[i].data, places[i], outputs[i].bytes());
  }
  if (ownQueue_) transfers_.follow(compute_);
  arrivals_.clear();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!isResident(outputs[i])) {
      download(outputs_[i], outputs[i]);
    } else if (!outputs[i].onDevice && !reachesPageable_) {
      // Another run may borrow the same memory as pageable, and have the host read it.
      arrivals_.push_back({outputs[i].data, nullptr, outputs[i].bytes()});
    }
  }
}

void Lane::complete() try {
  int64_t total = 0;
  for (const Arrival& arrival : arrivals_) total += arrival.from != nullptr ? arrival.bytes : 0;
  std::optional<HostCopier> copier;  // Not while the kernels run: its threads would only spin
  for (size_t i = 0; i < arrivals_.size(); ++i) {
    if (arrivals_[i].from == nullptr) continue;
    transfers_.await(i);
    if (!copier) copier.emplace(copiers_, total);
    copier->copy(arrivals_[i].to, arrivals_[i].from, arrivals_[i].bytes);
  }
  arrivals_.clear();
  transfers_.finish();
} catch (...) {
  arrivals_.clear();  // The caller may now free its tensors
  throw;
}

void Lane::release() {
  inputs_.clear();
  outputs_.clear();
  parcel_ = {};
}

bool Lane::owes(TensorViews tensors) const {
  return std::ranges::any_of(arrivals_, [&](const Arrival& arrival) {
    return TensorView{ElementType::UInt8, {&arrival.bytes, 1}, arrival.to}.overlapsAny(tensors);
  });
}

}  // namespace smalti::internal::engine
