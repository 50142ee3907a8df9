#include "tests/codegen/emulator/emulated_device.h"

#include <atomic>
#include <filesystem>
#include <fstream>

#include "codegen/backends/compile.h"
#include "engine/devices/cpu/host_device.h"
#include "ops/support/error.h"
#include "tests/codegen/emulator/emulator.h"

namespace smalti::internal::emulator {
namespace {

template <class Element>
std::vector<Element> reversed(const std::vector<Element>& elements) {
  return {elements.rbegin(), elements.rend()};
}

TensorMapDescriptor encode(const engine::Launch& launch, const engine::BoundTensorMap& map) {
  TensorMapDescriptor descriptor{.base = reinterpret_cast<const void*>(launch.addressOf(map)),
                                 .elementBytes = ops::bytesOf(map.type),
                                 .extents = reversed(map.extents),
                                 .strideBytes = reversed(map.strides),
                                 .swizzleBytes = map.swizzleBytes,
                                 .box = reversed(map.box),
                                 .lowerCorner = reversed(map.lowerCorner),
                                 .upperCorner = reversed(map.upperCorner),
                                 .windowStrides = reversed(map.windowStrides),
                                 .rounds = map.rounds};
  for (int64_t& stride : descriptor.strideBytes) stride *= descriptor.elementBytes;
  return descriptor;
}

class EmulatedFunction : public engine::Function {
 public:
  EmulatedFunction(std::string_view ir, const engine::Linkage& linkage)
      : name_(linkage.name), ir_(ir), kernel_(ir_) {
    for (const auto& buffer : linkage.buffers) constant_.push_back(buffer.isConstant);
    faults_ = linkage.faults;
  }

  void run(const engine::Launch& launch, const codegen::Target& target, uint64_t seed) const {
    Launch emulated{.blocks = launch.blocks,
                    .threads = launch.threads,
                    .warpThreads = target.warpThreads,
                    .cluster = launch.cluster,
                    .sharedBytes = launch.localBytes,
                    .dependent = target.dependentLaunch,
                    .flushesSubnormalOperands = target.processor == "gfx90a",
                    .seed = seed};
    auto word = launch.words.begin();
    for (size_t buffer = 0; buffer < constant_.size(); ++buffer) {
      emulated.buffers.push_back(
          {reinterpret_cast<void*>(*word++), launch.bufferBytes.at(buffer), constant_[buffer]});
    }
    if (faults_) emulated.buffers.push_back({reinterpret_cast<void*>(*word++), sizeof(uint32_t)});
    emulated.integers.assign(word, launch.words.end());
    for (const engine::BoundTensorMap& map : launch.tensorMaps) {
      emulated.tensorMaps.push_back(encode(launch, map));
    }
    try {
      kernel_.run(emulated);
    } catch (const ops::Error& error) {
      ops::internalError("{}\n  in {}", error.what(), saveIr());
    }
  }

 private:
  std::string saveIr() const {
    const std::filesystem::path path =
        std::filesystem::temp_directory_path() /
        fmt::format("{}-{:08x}.ll", name_, static_cast<uint32_t>(std::hash<std::string>()(ir_)));
    std::ofstream(path) << ir_;
    return path;
  }

  std::string name_;
  std::string ir_;
  EmulatedKernel kernel_;
  std::vector<bool> constant_;
  bool faults_ = false;
};

/// Its clock counts the bytes of the kernels' buffers. The emulator's own speed says nothing about
/// a GPU's, and a choice that is made by timing should be the same in every test.
class CountingQueue : public engine::Queue {
 public:
  CountingQueue(std::unique_ptr<engine::Queue> queue, const std::atomic<int64_t>& bytes)
      : queue_(std::move(queue)), bytes_(bytes) {}

  double time(const std::function<void()>& work) override {
    constexpr double secondsOfByte = 1e-6;
    const int64_t before = bytes_;
    work();
    return secondsOfByte * static_cast<double>(bytes_ - before);
  }

  std::unique_ptr<engine::Recording> record(std::span<const engine::Launch> launches,
                                            bool stepByStep) override {
    return queue_->record(launches, stepByStep);
  }
  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    queue_->copy(to, from, bytes);
  }
  void divert(engine::ForeignStream, const std::function<void()>& work) override { work(); }
  void follow(engine::Queue&) override {}
  void mark(size_t) override {}
  void await(size_t) override {}
  void finish() override {}

 private:
  std::unique_ptr<engine::Queue> queue_;
  const std::atomic<int64_t>& bytes_;
};

class EmulatedGpu : public engine::HostDevice {
 public:
  explicit EmulatedGpu(codegen::Target target) : target_(std::move(target)) {}

  std::string name() const override { return "emulated " + target_.processor; }
  const codegen::Target& target() const override { return target_; }
  /// So that inputs and outputs take the way that they take to a real GPU.
  bool usesHostMemory() const override { return false; }

  engine::CompiledCode compile(const codegen::Program& program,
                               const engine::Lowering&) const override {
    return {codegen::compile(program, target_, codegen::CodeForm::LlvmIr)};
  }

  std::shared_ptr<const engine::Function> load(std::string_view code,
                                               const engine::Linkage& linkage) const override {
    return std::make_shared<EmulatedFunction>(code, linkage);
  }

  void run(std::span<const engine::Launch> launches, engine::Scratch&) const override {
    for (const engine::Launch& launch : launches) {
      static_cast<const EmulatedFunction&>(*launch.function).run(launch, target_, nextSeed_++);
      for (const int64_t bytes : launch.bufferBytes) bytes_ += bytes;
    }
  }

  std::unique_ptr<engine::Queue> createQueue() const override {
    return std::make_unique<CountingQueue>(HostDevice::createQueue(), bytes_);
  }

 private:
  codegen::Target target_;
  mutable std::atomic<uint64_t> nextSeed_ = 0;
  mutable std::atomic<int64_t> bytes_ = 0;
};

}  // namespace

std::shared_ptr<const engine::Device> openEmulatedGpu(const codegen::Target& target) {
  return std::make_shared<EmulatedGpu>(target);
}

}  // namespace smalti::internal::emulator
