#include "engine/devices/common/gpus.h"

#include <algorithm>
#include <array>

#include "engine/devices/common/stream_device.h"
#include "engine/devices/cuda/launching.h"
#include "engine/devices/cuda/nvml.h"
#include "engine/support/text.h"
#include "ops/support/lists.h"

namespace smalti::internal::engine {
namespace cuda {
namespace {

CUdevice deviceAt(int ordinal) {
  CUdevice device = 0;
  SMALTI_CUDA(cuDeviceGet, &device, ordinal);
  return device;
}

int attributeOf(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  SMALTI_CUDA(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

codegen::NvidiaGpu modelOf(CUdevice device) {
  return {attributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
          attributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)};
}

int smCountOf(CUdevice device) {
  return attributeOf(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

std::string versionText() {
  return fmt::format("CUDA {}.{}", library().version / 1000, library().version % 1000 / 10);
}

std::string obstacleOf(codegen::NvidiaGpu model) {
  return obstacleTo([&] { model.target(1, 0); });
}

FoundGpu describe(CUdevice device) {
  std::array<char, 256> name{};
  SMALTI_CUDA(cuDeviceGetName, name.data(), name.size() - 1, device);
  size_t bytes = 0;
  SMALTI_CUDA(cuDeviceTotalMem, &bytes, device);
  return {fmt::format("{}, {}, {} SMs, {} GiB, {}", name.data(), modelOf(device).name(),
                      smCountOf(device), bytes >> 30, versionText()),
          obstacleOf(modelOf(device))};
}

/// A GPU that is one of `cards`.
FoundGpu describe(const std::vector<Card>& cards) {
  std::vector<std::string> models;
  for (const Card& card : cards) models.push_back(card.name + ", " + card.model.name());
  return {fmt::format("{}, {}", join(models, " or "), versionText()),
          obstacleOf(std::ranges::max(cards, {}, &Card::model).model)};
}

int deviceCount() {
  int count = 0;
  SMALTI_CUDA(cuDeviceGetCount, &count);
  return count;
}

codegen::Target targetOf(CUdevice device, std::string_view name, bool tensorFloat32) {
  const int sharedBytes =
      attributeOf(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  const int smCount = smCountOf(device);
  codegen::Target target = modelOf(device).target(smCount, sharedBytes);
  if (!name.empty() && name != target.processor)
    target = modelOf(device).earlierTarget(target, name);
  target.tensorFloat32 = tensorFloat32;
  return target;
}

class CudaDevice : public StreamDevice<Api> {
 public:
  CudaDevice(GpuDescription gpu, CUdevice device, codegen::NvidiaGpu model)
      : StreamDevice(std::move(gpu), retainPrimaryContext(device)),
        device_(device),
        model_(model) {}

  /// At the highest clocks, which a card under load does not hold.
  Ceilings ceilings() const override {
    const double cycles =
        1e3 * attributeOf(device_, CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * target().processors;
    const double transfers = 2e3 * attributeOf(device_, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    const codegen::PeakOperations peak = model_.peakOperations();
    return {transfers * attributeOf(device_, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8,
            cycles * peak.float32, cycles * peak.float16};
  }

  std::string codeFormat() const override {
    return fmt::format("cuda {} {}", driver().version, model_.name());
  }

  CompiledCode compile(const codegen::Program&, const Lowering& lower) const override {
    std::string code = lower();
    const Current current(context());
    return assemble(std::move(code), model_.soleModelOf(target()));
  }

  std::shared_ptr<const Function> load(std::string_view code,
                                       const Linkage& linkage) const override {
    const Current current(context());
    return loadKernel(context(), code, linkage.name, linkage.localBytes);
  }

  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    const Current current(context());
    const size_t size = std::max(bytes, memoryAlignment);
    if (kind == MemoryKind::Pinned) {
      void* pinned = nullptr;  // With unified addressing, the device's pointer is the same
      check(driver().cuMemHostAlloc(&pinned, size, CU_MEMHOSTALLOC_DEVICEMAP),
            fmt::format("pinning {} bytes", bytes));
      return own(context(), static_cast<std::byte*>(pinned), driver().cuMemFreeHost);
    }
    CUdeviceptr address = 0;
    check(driver().cuMemAlloc(&address, size),
          fmt::format("allocating {} bytes on {}", bytes, name()));
    return own(context(), reinterpret_cast<std::byte*>(address),
               [](std::byte* memory) { driver().cuMemFree(devicePointer(memory)); });
  }

  void checkProcess() const override { driver(); }

  std::unique_ptr<Queue> createQueue() const override {
    return cuda::createQueue(context(), target().dependentLaunch);
  }

 private:
  CUdevice device_;
  codegen::NvidiaGpu model_;
};

}  // namespace
}  // namespace cuda

std::vector<FoundGpu> listCudaDevices() {
  std::vector<FoundGpu> found;
  if (cuda::driver().absent) return found;
  if (!cuda::driver().problem.empty()) ops::unsupported("{}", cuda::driver().problem);
  const int count = cuda::deviceCount();
  for (int i = 0; i < count; ++i) found.push_back(cuda::describe(cuda::deviceAt(i)));
  return found;
}

std::optional<std::vector<FoundGpu>> listCudaDevicesWithoutStarting() {
  const auto visible = cuda::awaitsStart() ? cuda::visibleCards() : std::nullopt;
  if (!visible) return std::nullopt;
  return ops::mapped(*visible, [](const auto& cards) { return cuda::describe(cards); });
}

std::shared_ptr<const Device> openCuda(int ordinal, std::string_view target, bool tensorFloat32) {
  if (const std::string& problem = cuda::driver().problem; !problem.empty())
    ops::unsupported("cannot use a CUDA device: {}", problem);
  checkOrdinal("cuda", ordinal, cuda::deviceCount());
  const CUdevice device = cuda::deviceAt(ordinal);
  const codegen::NvidiaGpu model = cuda::modelOf(device);
  const GpuDescription gpu{
      fmt::format("cuda:{}", ordinal),
      cuda::attributeOf(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0,
      cuda::attributeOf(device, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0,
      cuda::targetOf(device, target, tensorFloat32)};
  return std::make_shared<cuda::CudaDevice>(gpu, device, model);
}

}  // namespace smalti::internal::engine
