#include "engine/devices/hip/hip_device.h"

#include <algorithm>

#include "codegen/tile/program.h"
#include "engine/devices/hip/queue.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace hip {
namespace {

/// hipHostMallocPortable, Mapped and Coherent: a kernel's write shows without a synchronisation.
constexpr unsigned pinnedFlags = 0x1 | 0x2 | 0x40000000;
constexpr uintptr_t streamPerThread = 2;

Properties propertiesOf(int ordinal) {
  Properties properties{};
  SMALTI_HIP(hipGetDevicePropertiesR0600, &properties, ordinal);
  properties.name.back() = properties.architecture.back() = '\0';
  return properties;
}

/// Code that names no features loads whichever the device has.
std::string_view processorOf(const Properties& properties) {
  const std::string_view identifier = properties.architecture.data();
  return identifier.substr(0, identifier.find(':'));
}

codegen::Target targetOf(const Properties& properties) {
  codegen::Target target = codegen::amdTarget(processorOf(properties), properties.smCount);
  target.sharedBytes = std::min<int64_t>(target.sharedBytes, properties.sharedBytes);
  return target;
}

class HipDevice : public Device {
 public:
  HipDevice(int ordinal, const Properties& properties, bool tensorFloat32)
      : ordinal_(ordinal),
        integrated_(properties.integrated != 0),
        readsPageable_(properties.pageableMemoryAccess != 0),
        target_(targetOf(properties)) {
    target_.tensorFloat32 = tensorFloat32;
    const Current current(ordinal_);
    idleStream_ = Api::createStream(ordinal_);
  }

  std::string name() const override { return fmt::format("hip:{}", ordinal_); }
  const codegen::Target& target() const override { return target_; }
  std::string codeFormat() const override { return "hip"; }

  std::shared_ptr<const Function> load(std::string_view code, const codegen::Program& program,
                                       int64_t) const override {
    const Current current(ordinal_);
    auto kernel = std::make_shared<LoadedKernel>();
    kernel->image = code;
    Module module = nullptr;
    SMALTI_HIP(hipModuleLoadData, &module, kernel->image.data());
    kernel->module = own(module, runtime().hipModuleUnload);
    SMALTI_HIP(hipModuleGetFunction, &kernel->entry, module, program.name.c_str());
    return kernel;
  }

  bool usesHostMemory() const override { return false; }
  bool reachesHostMemory() const override { return integrated_ && readsPageable_; }
  bool isIntegrated() const override { return integrated_; }

  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    const Current current(ordinal_);
    const size_t size = std::max(bytes, memoryAlignment);
    const bool pinned = kind == MemoryKind::Pinned;
    void* memory = nullptr;
    check(pinned ? runtime().hipHostMalloc(&memory, size, pinnedFlags)
                 : runtime().hipMalloc(&memory, size),
          fmt::format("{} {} bytes on {}", pinned ? "pinning" : "allocating", bytes, name()));
    return own(static_cast<std::byte*>(memory), pinned ? runtime().hipHostFree : runtime().hipFree);
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) const override {
    if (bytes == 0) return;
    const Current current(ordinal_);
    const auto stream = reinterpret_cast<Stream>(streamPerThread);
    Api::copy(to, from, bytes, stream);
    SMALTI_HIP(hipStreamSynchronize, stream);
  }

  std::optional<int64_t> bytesInUse() const override {
    const Current current(ordinal_);
    size_t free = 0, total = 0;
    SMALTI_HIP(hipMemGetInfo, &free, &total);
    return total - free;
  }

  std::string failure() const override try {
    const Current current(ordinal_);
    SMALTI_HIP(hipStreamQuery, idleStream_.get());
    return {};
  } catch (const ops::Error& error) {
    return error.what();
  }

  void checkProcess() const override { runtime(); }

  void finish() const override {
    const Current current(ordinal_);
    SMALTI_HIP(hipDeviceSynchronize);
  }

  void await(ForeignStream stream) const override {
    const Current current(ordinal_);
    SMALTI_HIP(hipStreamSynchronize, static_cast<Stream>(stream));
  }

  std::unique_ptr<Queue> createQueue() const override { return hip::createQueue(ordinal_); }

 private:
  int ordinal_;
  bool integrated_;
  bool readsPageable_;
  codegen::Target target_;
  std::shared_ptr<OpaqueStream> idleStream_;
};

}  // namespace
}  // namespace hip

std::vector<FoundGpu> listHipDevices() {
  std::vector<FoundGpu> found;
  const hip::Runtime& runtime = hip::runtime();
  if (!runtime.absent && !runtime.problem.empty()) ops::unsupported("{}", runtime.problem);
  for (int ordinal = 0; ordinal < runtime.devices; ++ordinal) {
    const hip::Properties properties = hip::propertiesOf(ordinal);
    found.push_back(
        {fmt::format("{}, {}, {} SMs, {} GiB, HIP {}.{}", properties.name.data(),
                     hip::processorOf(properties), properties.smCount, properties.globalBytes >> 30,
                     runtime.version / 10'000'000, runtime.version / 100'000 % 100)});
    FoundGpu& gpu = found.back();
    gpu.obstacle = obstacleTo([&] { gpu.target = hip::targetOf(properties); });
  }
  return found;
}

std::shared_ptr<const Device> openHip(int ordinal, bool tensorFloat32) {
  const hip::Runtime& runtime = hip::runtime();
  if (!runtime.problem.empty()) ops::unsupported("cannot use a HIP device: {}", runtime.problem);
  if (ordinal >= runtime.devices)
    ops::invalidInput("there is no device hip:{}: this machine has {}", ordinal, runtime.devices);
  return std::make_shared<hip::HipDevice>(ordinal, hip::propertiesOf(ordinal), tensorFloat32);
}

}  // namespace smalti::internal::engine
