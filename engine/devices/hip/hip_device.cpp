#include "engine/devices/common/gpus.h"

#include <algorithm>

#include "engine/devices/common/stream_device.h"
#include "engine/devices/hip/runtime.h"

namespace smalti::internal::engine {
namespace hip {
namespace {

/// hipHostMallocPortable, Mapped and Coherent: a kernel's write shows without a synchronisation.
constexpr unsigned pinnedFlags = 0x1 | 0x2 | 0x40000000;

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

struct LoadedKernel : Function {
  std::string image;  ///< The runtime may read it for as long as the module is loaded
  Owned<Module> module;
  Entry entry = nullptr;
};

/// A stream whose recordings launch each kernel again, on streams of their own that fork from it
/// and join it. They are not HIP graphs, whose updates take memory that is never given back.
class HipQueue : public StreamQueue<Api> {
 public:
  explicit HipQueue(int ordinal) : StreamQueue(ordinal), fork_(Api::createEvent(ordinal, false)) {}

  std::unique_ptr<Recording> record(std::span<const Launch> launches, bool stepByStep) override {
    const Current current(destination().context);
    return std::make_unique<Launches>(*this, launches, stepByStep);
  }

 private:
  class Launches : public Recording {
   public:
    Launches(HipQueue& queue, std::span<const Launch> launches, bool stepByStep)
        : queue_(queue),
          stepByStep_(stepByStep),
          launches_(launches.begin(), launches.end()),
          ended_(launches.size()) {
      const int ordinal = queue.destination().context;
      for (Launch& launch : launches_) {
        if (stepByStep) {
          launch.stream = 0;
          launch.after.clear();
        }
        branches_ = std::max<size_t>(branches_, launch.stream);
        for (const int awaited : launch.after) ended_[awaited] = Api::createEvent(ordinal, false);
        arguments_.resize(std::max(arguments_.size(), launch.words.size()));
      }
      while (queue.branches_.size() < branches_)
        queue.branches_.push_back(Api::createStream(ordinal));
    }

    void rebind(int position, const Launch& launch) override {
      launches_[position].words = launch.words;
      launches_[position].blocks = launch.blocks;
    }

    void replay() override {
      const Current current(queue_.destination().context);
      Event fork = queue_.fork_.get();
      const auto join = [&] {
        for (size_t branch = 1; branch <= branches_; ++branch)
          chain(stream(0), stream(branch), fork);
      };
      for (size_t branch = 1; branch <= branches_; ++branch) chain(stream(branch), stream(0), fork);
      try {
        for (size_t position = 0; position < launches_.size(); ++position) start(position);
      } catch (...) {
        join();  // So that waiting for the queue still waits for every kernel
        throw;
      }
      join();
    }

   private:
    Stream stream(size_t number) const {
      return number == 0 ? queue_.destination().stream : queue_.branches_[number - 1].get();
    }

    void start(size_t position) {
      Launch& launch = launches_[position];
      if (launch.blocks > UINT32_MAX / launch.threads)
        ops::unsupported("{}: {} blocks are more than a grid holds", launch.label, launch.blocks);
      Stream on = stream(launch.stream);
      for (const int awaited : launch.after) Api::waitFor(on, ended_[awaited].get());
      for (size_t word = 0; word < launch.words.size(); ++word)
        arguments_[word] = &launch.words[word];
      Status status = runtime().hipModuleLaunchKernel(
          static_cast<const LoadedKernel&>(*launch.function).entry, launch.blocks, 1, 1,
          launch.threads, 1, 1, launch.localBytes, on, arguments_.data(), nullptr);
      if (status == success && stepByStep_) status = runtime().hipStreamSynchronize(on);
      if (status != success) {
        check(status, fmt::format("running {} ({} blocks of {} threads, {} shared bytes)",
                                  launch.label, launch.blocks, launch.threads, launch.localBytes));
      }
      if (ended_[position]) Api::record(ended_[position].get(), on);
    }

    HipQueue& queue_;
    bool stepByStep_;
    std::vector<Launch> launches_;
    /// For each launch that another stream awaits.
    std::vector<Owned<Event>> ended_;
    size_t branches_ = 0;
    std::vector<void*> arguments_;
  };

  Owned<Event> fork_;
  /// Streams 1 and up of every recording.
  std::vector<Owned<Stream>> branches_;
};

class HipDevice : public StreamDevice<Api> {
 public:
  using StreamDevice::StreamDevice;

  std::string codeFormat() const override { return "hip"; }

  std::shared_ptr<const Function> load(std::string_view code,
                                       const Linkage& linkage) const override {
    const Current current(context());
    auto kernel = std::make_shared<LoadedKernel>();
    kernel->image = code;
    Module module = nullptr;
    SMALTI_HIP(hipModuleLoadData, &module, kernel->image.data());
    kernel->module = own(module, runtime().hipModuleUnload);
    SMALTI_HIP(hipModuleGetFunction, &kernel->entry, module, linkage.name.c_str());
    return kernel;
  }

  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    const Current current(context());
    const size_t size = std::max(bytes, memoryAlignment);
    const bool pinned = kind == MemoryKind::Pinned;
    void* memory = nullptr;
    check(pinned ? runtime().hipHostMalloc(&memory, size, pinnedFlags)
                 : runtime().hipMalloc(&memory, size),
          fmt::format("{} {} bytes on {}", pinned ? "pinning" : "allocating", bytes, name()));
    return own(static_cast<std::byte*>(memory), pinned ? runtime().hipHostFree : runtime().hipFree);
  }

  void checkProcess() const override { runtime(); }

  std::unique_ptr<Queue> createQueue() const override {
    const Current current(context());
    return std::make_unique<HipQueue>(context());
  }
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
  checkOrdinal("hip", ordinal, runtime.devices);
  const hip::Properties properties = hip::propertiesOf(ordinal);
  GpuDescription gpu{fmt::format("hip:{}", ordinal), properties.integrated != 0,
                     properties.pageableMemoryAccess != 0, hip::targetOf(properties)};
  gpu.target.tensorFloat32 = tensorFloat32;
  return std::make_shared<hip::HipDevice>(std::move(gpu), ordinal);
}

}  // namespace smalti::internal::engine
