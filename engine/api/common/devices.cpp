#include "engine/api/common/bridge.h"

namespace smalti {

using namespace detail;

Device::Device(const std::string& name) try
    : state_(std::make_shared<State>(State{engine::openDevice(name, 1)})) {
} catch (...) {
  rethrowPublicly();
}

Device::Device(const Model& model)
    : state_(std::make_shared<State>(State{Access::stateOf(model).compiled->outline().device})) {}

std::string Device::name() const { return state_->device->name(); }

Tensor Device::allocate(ElementType type, Shape shape, Location location) const try {
  const engine::Device& device = *state_->device;
  if (device.usesHostMemory()) location = Location::Host;
  const int64_t bytes = ops::Tensor(toEngine(type), shape, nullptr).bytes();
  const auto kind =
      location == Location::Pinned ? engine::MemoryKind::Pinned : engine::MemoryKind::Device;
  const engine::Memory memory =
      location == Location::Host ? engine::allocateHost(bytes) : device.allocate(bytes, kind);
  return Access::wrap({toEngine(type), std::move(shape), memory}, location,
                      location == Location::Device ? state_->device : nullptr);
} catch (...) {
  rethrowPublicly();
}

void Device::copy(const Tensor& from, const Tensor& to) const try {
  if (from.type() != to.type() || from.shape() != to.shape()) {
    ops::invalidInput("cannot copy {}{} to {}{}", nameOf(from.type()), engine::listOf(from.shape()),
                      nameOf(to.type()), engine::listOf(to.shape()));
  }
  const engine::Device& device = *state_->device;
  device.copy(viewOf(to, device).data, viewOf(from, device).data, from.bytes());
} catch (...) {
  rethrowPublicly();
}

void Device::synchronize() const try { state_->device->finish(); } catch (...) {
  rethrowPublicly();
}

void Device::synchronize(void* stream) const try { state_->device->await(stream); } catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
