// Tensors, and the files that they are read from and written to.

#include "engine/api/common/bridge.h"
#include "engine/tensors/tensors.h"

namespace smalti {

using namespace detail;

namespace {

void checkPosition(const Tensor& tensor, int64_t position) {
  if (position >= 0 && position < hostTensorOf(tensor).elements()) return;
  throw Error(ErrorKind::InvalidInput, fmt::format("a tensor of {} elements has no element {}",
                                                   tensor.elements(), position));
}

}  // namespace

std::string_view nameOf(ElementType type) {
  return type == ElementType::String ? "string" : ops::nameOf(toEngine(type));
}

Tensor::Tensor(std::shared_ptr<State> state) : state_(std::move(state)) {}

Tensor::Tensor(ElementType type, Shape shape) try : state_(std::make_shared<State>()) {
  if (type != ElementType::String) {
    state_->tensor = {toEngine(type), std::move(shape)};
  } else {
    state_->tensor = {ops::ElementType::Bool, std::move(shape), nullptr};
    state_->strings.emplace(elements());
  }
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
  if (engine::hasEnding(path.native(), ".pb"))
    return std::get<Tensor>(readProto(path, false, false));
  return Access::wrap(engine::readNpy(path));
} catch (...) {
  rethrowPublicly(path);
}

ElementType Tensor::type() const {
  return state_->strings ? ElementType::String : toPublic(state_->tensor.type());
}
const Shape& Tensor::shape() const { return state_->tensor.shape(); }
int64_t Tensor::elements() const { return state_->tensor.elements(); }
int64_t Tensor::bytes() const { return state_->strings ? 0 : state_->tensor.bytes(); }
Location Tensor::location() const { return state_->location; }
void* Tensor::data() const { return state_->tensor.data(); }

void* Tensor::hostData(ElementType wanted) const {
  if (wanted != type()) {
    throw Error(ErrorKind::InvalidInput,
                fmt::format("the tensor holds {}, not {}", nameOf(type()), nameOf(wanted)));
  }
  return hostTensorOf(*this).data();
}

std::span<std::string> Tensor::strings() const {
  if (state_->strings) return *state_->strings;
  throw Error(ErrorKind::InvalidInput,
              fmt::format("the tensor holds {}, not strings", nameOf(type())));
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
  if (type == ElementType::String && state_->strings) return *this;
  return Access::wrap(engine::convertExactly(hostTensorOf(*this), toEngine(type)));
} catch (...) {
  rethrowPublicly();
}

void Tensor::write(const std::filesystem::path& path) const try {
  if (state_->strings) ops::unsupported("strings cannot be written to a .npy file");
  if (engine::hasEnding(path.native(), ".pb"))
    ops::unsupported("a tensor is written as .npy, and not as .pb");
  engine::writeNpy(path, hostTensorOf(*this));
} catch (...) {
  rethrowPublicly(path);
}

}  // namespace smalti
