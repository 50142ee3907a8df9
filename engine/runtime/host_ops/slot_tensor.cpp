#include "engine/runtime/host_ops/slot_tensor.h"

#include "engine/devices/cpu/host_device.h"
#include "ops/types/checked_bytes.h"

namespace smalti::internal::engine {
namespace {

Memory hostMemoryOf(int64_t bytes) {
  constexpr int64_t mostRecycled = 4096;  // Enough for counters, conditions and sizes
  if (bytes > mostRecycled) return allocateHost(bytes);
  return {static_cast<std::byte*>(Recycler::take(bytes)),
          [bytes](std::byte* block) { Recycler::give(block, bytes); }, Recycled<std::byte>()};
}

}  // namespace

SlotTensor::SlotTensor(ops::ElementType type, std::span<const int64_t> shape)
    : SlotTensor(type, shape, hostMemoryOf(checkedBytes(type, shape))) {}

SlotTensor::SlotTensor(const ops::Tensor& tensor)
    : SlotTensor(tensor.type(), tensor.shape(),
                 {std::make_shared<ops::Tensor>(tensor), tensor.data()}) {}

}  // namespace smalti::internal::engine
