#include "engine/api/bridge.h"
#include "engine/tensors/convert.h"
#include "engine/tensors/npy.h"

namespace smalti {

using namespace detail;

namespace {

void checkPosition(const Tensor& tensor, int64_t position) {
  if (position >= 0 && position < hostTensorOf(tensor).elements()) return;
  throw Error(ErrorKind::InvalidInput, fmt::format("a tensor of {} elements has no element {}",
                                                   tensor.elements(), position));
}

}  // namespace

std::string_view nameOf(ElementType type) { return ops::nameOf(toEngine(type)); }

Tensor::Tensor(std::shared_ptr<State> state) : state_(std::move(state)) {}

Tensor::Tensor(ElementType type, Shape shape) try
    : Tensor(Access::wrap({toEngine(type), std::move(shape)})) {
} catch (...) {
  rethrowPublicly();
}

Tensor Tensor::borrow(ElementType type, Shape shape, void* data, Location location) try {
  const engine::Memory unowned(engine::Memory(), static_cast<std::byte*>(data));
  ops::Tensor tensor(toEngine(type), std::move(shape), unowned);
  const auto address = reinterpret_cast<uintptr_t>(data);
  if ((address == 0 && tensor.elements() > 0) || address % ops::bytesOf(tensor.type()) != 0) {
    ops::invalidInput("{} elements cannot lie at address {:#x}", nameOf(type), address);
  }
  return Access::wrap(std::move(tensor), location);
} catch (...) {
  rethrowPublicly();
}

Tensor Tensor::read(const std::filesystem::path& path) try {
  return Access::wrap(path.extension() == ".pb" ? importers::readTensorProto(path)
                                                : engine::readNpy(path));
} catch (...) {
  rethrowPublicly(path);
}

ElementType Tensor::type() const { return toPublic(state_->tensor.type()); }
const Shape& Tensor::shape() const { return state_->tensor.shape(); }
int64_t Tensor::elements() const { return state_->tensor.elements(); }
int64_t Tensor::bytes() const { return state_->tensor.bytes(); }
Location Tensor::location() const { return state_->location; }
void* Tensor::data() const { return state_->tensor.data(); }

void* Tensor::hostData(ElementType wanted) const {
  if (wanted != type()) {
    throw Error(ErrorKind::InvalidInput,
                fmt::format("the tensor holds {}, not {}", nameOf(type()), nameOf(wanted)));
  }
  return hostTensorOf(*this).data();
}

double Tensor::at(int64_t position) const {
  checkPosition(*this, position);
  return state_->tensor.realAt(position);
}

void Tensor::set(int64_t position, double value) {
  checkPosition(*this, position);
  state_->tensor.set(position, value);
}

Tensor Tensor::convert(ElementType type) const try {
  return Access::wrap(engine::convertExactly(hostTensorOf(*this), toEngine(type)));
} catch (...) {
  rethrowPublicly();
}

void Tensor::write(const std::filesystem::path& path) const try {
  engine::writeNpy(path, hostTensorOf(*this));
} catch (...) {
  rethrowPublicly(path);
}

}  // namespace smalti
