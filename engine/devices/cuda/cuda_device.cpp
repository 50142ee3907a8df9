#include "engine/devices/cuda/cuda_device.h"

#include <algorithm>
#include <array>

#include "codegen/tile/program.h"
#include "engine/devices/cuda/module.h"
#include "engine/devices/cuda/nvml.h"
#include "engine/devices/cuda/queue.h"
#include "engine/support/text.h"
#include "ops/support/error.h"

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

int capabilityOf(CUdevice device) {
  return attributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
         attributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

int smCountOf(CUdevice device) {
  return attributeOf(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

std::string versionText() {
  return fmt::format("CUDA {}.{}", library().version / 1000, library().version % 1000 / 10);
}

std::string obstacleOf(int capability) {
  return obstacleTo([&] { codegen::nvidiaTarget(capability, 1, 0); });
}

FoundGpu describe(CUdevice device) {
  std::array<char, 256> name{};
  SMALTI_CUDA(cuDeviceGetName, name.data(), name.size() - 1, device);
  size_t bytes = 0;
  SMALTI_CUDA(cuDeviceTotalMem, &bytes, device);
  return {fmt::format("{}, sm_{}, {} SMs, {} GiB, {}", name.data(), capabilityOf(device),
                      smCountOf(device), bytes >> 30, versionText()),
          obstacleOf(capabilityOf(device))};
}

/// A GPU that is one of `cards`.
FoundGpu describe(const std::vector<Card>& cards) {
  std::vector<std::string> models;
  for (const Card& card : cards)
    models.push_back(fmt::format("{}, sm_{}", card.name, card.capability));
  return {fmt::format("{}, {}", join(models, " or "), versionText()),
          obstacleOf(std::ranges::max(cards, {}, &Card::capability).capability)};
}

int deviceCount() {
  int count = 0;
  SMALTI_CUDA(cuDeviceGetCount, &count);
  return count;
}

codegen::Target targetOf(CUdevice device, std::string_view name, bool tensorFloat32) {
  const codegen::Target own = codegen::nvidiaTarget(
      capabilityOf(device), smCountOf(device),
      attributeOf(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
  codegen::Target target = name.empty() || name == own.processor ? own : codegen::namedTarget(name);
  // Code for sm_90a runs on no other model.
  const bool runs = target.processor == own.processor ||
                    (target.architecture == own.architecture && !name.ends_with('a') &&
                     std::stoi(target.processor.substr(3)) <= capabilityOf(device));
  if (!runs)
    ops::invalidInput("this GPU is an {}, and cannot run code for {}", own.processor, name);
  target.processors = own.processors;
  target.sharedBytes = std::min(target.sharedBytes, own.sharedBytes);
  target.tensorFloat32 = tensorFloat32;
  return target;
}

class CudaDevice : public Device {
 public:
  CudaDevice(int ordinal, std::string_view target, bool tensorFloat32)
      : ordinal_(ordinal),
        device_(deviceAt(ordinal)),
        capability_(capabilityOf(device_)),
        integrated_(attributeOf(device_, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0),
        readsPageable_(attributeOf(device_, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0),
        target_(targetOf(device_, target, tensorFloat32)),
        context_(retainPrimaryContext(device_)) {
    const Current current(context_);
    idleStream_ = createStream(context_);
  }

  std::string name() const override { return fmt::format("cuda:{}", ordinal_); }
  const codegen::Target& target() const override { return target_; }

  /// At the highest clocks, which a card under load does not hold.
  Ceilings ceilings() const override {
    const double cycles =
        1e3 * attributeOf(device_, CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * target_.processors;
    const double transfers = 2e3 * attributeOf(device_, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    const codegen::PeakOperations peak = codegen::nvidiaPeakOperations(capability_);
    return {transfers * attributeOf(device_, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8,
            cycles * peak.float32, cycles * peak.float16};
  }

  std::string codeFormat() const override {
    return fmt::format("cuda {} sm_{}", driver().version, capability_);
  }

  CompiledCode compile(const codegen::Program&, const Lowering& lower) const override {
    std::string ptx = lower();
    const Current current(context_);
    return assemble(std::move(ptx), capability_, target_.processor.ends_with('a'));
  }

  std::shared_ptr<const Function> load(std::string_view code, const codegen::Program& program,
                                       int64_t localBytes) const override {
    const Current current(context_);
    return loadKernel(context_, code, program.name, localBytes);
  }

  bool usesHostMemory() const override { return false; }
  bool reachesHostMemory() const override { return integrated_ && readsPageable_; }
  bool isIntegrated() const override { return integrated_; }

  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    const Current current(context_);
    const size_t size = std::max(bytes, memoryAlignment);
    if (kind == MemoryKind::Pinned) {
      void* pinned = nullptr;  // With unified addressing, the device's pointer is the same
      check(driver().cuMemHostAlloc(&pinned, size, CU_MEMHOSTALLOC_DEVICEMAP),
            fmt::format("pinning {} bytes", bytes));
      return own(context_, static_cast<std::byte*>(pinned), driver().cuMemFreeHost);
    }
    CUdeviceptr address = 0;
    check(driver().cuMemAlloc(&address, size),
          fmt::format("allocating {} bytes on {}", bytes, name()));
    return own(context_, reinterpret_cast<std::byte*>(address),
               [](std::byte* memory) { driver().cuMemFree(devicePointer(memory)); });
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) const override {
    if (bytes == 0) return;
    const Current current(context_);
    SMALTI_CUDA(cuMemcpyAsync, devicePointer(to), devicePointer(from), bytes, CU_STREAM_PER_THREAD);
    SMALTI_CUDA(cuStreamSynchronize, CU_STREAM_PER_THREAD);
  }

  std::optional<int64_t> bytesInUse() const override {
    const Current current(context_);
    size_t free = 0;
    size_t total = 0;
    SMALTI_CUDA(cuMemGetInfo, &free, &total);
    return total - free;
  }

  /// Once a context has a sticky error, the driver gives it for every stream.
  std::string failure() const override try {
    const Current current(context_);
    SMALTI_CUDA(cuStreamQuery, idleStream_.get());
    return {};
  } catch (const ops::Error& error) {
    return error.what();
  }

  void checkProcess() const override { driver(); }

  void finish() const override {
    const Current current(context_);
    SMALTI_CUDA(cuCtxSynchronize);
  }

  void await(ForeignStream stream) const override {
    const Current current(context_);
    SMALTI_CUDA(cuStreamSynchronize, static_cast<CUstream>(stream));
  }

  std::unique_ptr<Queue> createQueue() const override {
    return cuda::createQueue(context_, target_.dependentLaunch);
  }

 private:
  int ordinal_;
  CUdevice device_;
  int capability_;
  bool integrated_;
  bool readsPageable_;  ///< A discrete card may too, but slowly
  codegen::Target target_;
  Context context_;
  Owned<CUstream> idleStream_;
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
  std::vector<FoundGpu> found;
  for (const std::vector<cuda::Card>& cards : *visible) found.push_back(cuda::describe(cards));
  return found;
}

std::shared_ptr<const Device> openCuda(int ordinal, std::string_view target, bool tensorFloat32) {
  if (const std::string& problem = cuda::driver().problem; !problem.empty())
    ops::unsupported("cannot use a CUDA device: {}", problem);
  if (const int count = cuda::deviceCount(); ordinal >= count) {
    ops::invalidInput("there is no device cuda:{}: this machine has {}", ordinal, count);
  }
  return std::make_shared<cuda::CudaDevice>(ordinal, target, tensorFloat32);
}

}  // namespace smalti::internal::engine
