#pragma once

#include "engine/devices/common/device.h"

namespace smalti::internal::tests {

/// Another device, for a test to override a part of.
class ForwardingDevice : public engine::Device {
 public:
  explicit ForwardingDevice(std::shared_ptr<const engine::Device> device)
      : device_(std::move(device)) {}

  std::string name() const override { return device_->name(); }
  const codegen::Target& target() const override { return device_->target(); }
  std::string codeFormat() const override { return device_->codeFormat(); }
  engine::CompiledCode compile(const codegen::Program& program,
                               const engine::Lowering& lower) const override {
    return device_->compile(program, lower);
  }
  std::shared_ptr<const engine::Function> load(std::string_view code,
                                               const engine::Linkage& linkage) const override {
    return device_->load(code, linkage);
  }
  bool usesHostMemory() const override { return device_->usesHostMemory(); }
  bool reachesHostMemory() const override { return device_->reachesHostMemory(); }
  bool isIntegrated() const override { return device_->isIntegrated(); }
  int64_t largestAllocation() const override { return device_->largestAllocation(); }
  engine::Memory allocate(int64_t bytes, engine::MemoryKind kind) const override {
    return device_->allocate(bytes, kind);
  }
  void copy(std::byte* to, const std::byte* from, int64_t bytes) const override {
    device_->copy(to, from, bytes);
  }
  std::unique_ptr<engine::Queue> createQueue() const override { return device_->createQueue(); }

 private:
  std::shared_ptr<const engine::Device> device_;
};

}  // namespace smalti::internal::tests
