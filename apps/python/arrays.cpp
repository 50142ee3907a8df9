#include "arrays.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "gil.h"

namespace smalti::python {
namespace {

/// The slow ways are in Python.
nb::object helper(const char* name) { return nb::module_::import_("smalti._arrays").attr(name); }

bool isNumpy(nb::handle object) {
  static const nb::handle type =
      nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  return object.type().is(type);
}

nb::dlpack::dtype dtypeOf(ElementType type) {
  using enum nb::dlpack::dtype_code;
  // In the order of ElementType.
  static constexpr std::pair<nb::dlpack::dtype_code, uint8_t> dtypes[] = {
      {Bool, 8},  {Int, 8},   {Int, 16},   {Int, 32},    {Int, 64},   {UInt, 8},  {UInt, 16},
      {UInt, 32}, {UInt, 64}, {Float, 16}, {Bfloat, 16}, {Float, 32}, {Float, 64}};
  static_assert(std::size(dtypes) == static_cast<size_t>(ElementType::String));
  if (type == ElementType::String) throw Error(ErrorKind::InvalidInput, "DLPack has no strings");
  const auto [code, bits] = dtypes[static_cast<size_t>(type)];
  return {static_cast<uint8_t>(code), bits, 1};
}

/// The N of "cuda:N", or -1 for any other device.
int cudaOrdinalOf(const Device& device) {
  const std::string name = device.name();
  return name.starts_with("cuda:") ? std::stoi(name.substr(5)) : -1;
}

[[noreturn]] void refuse(const Port& port, const std::string& reason) {
  throw Error(ErrorKind::InvalidInput, '"' + port.name + "\" " + reason);
}

[[noreturn]] void refuseDevice(const Port& port, const Device& device) {
  refuse(port, "is in the memory of a device other than the model's, " + device.name());
}

/// What an OrtValue holds, or else the object itself.
nb::object contentsOf(nb::handle object) {
  return isNumpy(object) ? nb::borrow(object) : nb::getattr(object, "_smalti_contents", object);
}

template <class Predicate>
ElementType findNumberType(const Predicate& matches) {
  for (int number = 0; number < static_cast<int>(ElementType::String); ++number) {
    if (matches(static_cast<ElementType>(number))) return static_cast<ElementType>(number);
  }
  throw Error(ErrorKind::Unsupported, "a GPU's tensor cannot have that element type");
}

template <class Framework>
nb::object share(const Tensor& tensor, nb::handle owner, nb::dlpack::dtype dtype, int deviceType,
                 int ordinal) {
  const Shape& shape = tensor.shape();
  return nb::ndarray<Framework>(tensor.data(), shape.size(),
                                reinterpret_cast<const size_t*>(shape.data()), owner, nullptr,
                                dtype, deviceType, ordinal)
      .cast();
}

nb::object arrayOf(const Tensor& tensor) {
  if (tensor.type() == ElementType::String) {
    const std::span<std::string> strings = tensor.strings();
    return helper("string_array")(std::vector(strings.begin(), strings.end()), tensor.shape());
  }
  const bool foreign = tensor.type() == ElementType::BFloat16;  // To NumPy
  const nb::capsule owner(new Tensor(tensor),
                          [](void* owned) noexcept { delete static_cast<Tensor*>(owned); });
  nb::object array =
      share<nb::numpy>(tensor, owner, dtypeOf(foreign ? ElementType::UInt16 : tensor.type()),
                       nb::device::cpu::value, 0);
  return foreign ? array.attr("view")(helper("dtype_of")("bfloat16")) : array;
}

}  // namespace

ElementType typeNamed(std::string_view name) {
  return findNumberType([&](ElementType type) { return nameOf(type) == name; });
}

Buffer Buffer::adopt(const Device& device, nb::handle capsule) {
  nb::ndarray<nb::c_contig> array;
  if (!nb::try_cast(capsule, array, false))
    throw Error(ErrorKind::InvalidInput, "the tensor must be contiguous, in row-major order");
  const ElementType type =
      findNumberType([&](ElementType it) { return dtypeOf(it) == array.dtype(); });
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  return {device, Tensor::borrow(type, shape, array.data(), Location::Device), array};
}

Tensor Buffer::read() const {
  const WithoutGil release;
  Tensor copy(tensor.type(), tensor.shape());
  device.copy(tensor, copy);
  return copy;
}

void Buffer::write(nb::handle object) const {
  Borrower borrower(device);
  const Tensor source = borrower.readTensor(object, {"the source", tensor.type()});
  const WithoutGil release;
  device.copy(source, tensor);
}

Tensor Borrower::borrowBuffer(nb::handle buffer, const Port& port) {
  const Tensor& tensor = nb::cast<const Buffer&>(buffer).tensor;
  if (tensor.type() != port.type) refuse(port, "must hold " + std::string(nameOf(port.type)));
  if (tensor.location() == Location::Device && tensor.elements() > 0)
    someDeviceByte_ = tensor.data();
  buffers_.push_back(nb::borrow(buffer));
  return tensor;
}

Tensor Borrower::borrow(Array array, const Port& port) {
  const int kind = array.device_type();
  const bool onHost = kind == nb::device::cpu::value || kind == nb::device::cuda_host::value;
  if (!onHost && (kind != nb::device::cuda::value || array.device_id() != cudaOrdinalOf(device_)))
    refuseDevice(port, device_);
  void* data = const_cast<void*>(array.data());
  if (!onHost && array.size() > 0) someDeviceByte_ = data;
  Tensor tensor = Tensor::borrow(port.type, {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                                 data, onHost ? Location::Host : Location::Device);
  arrays_.push_back(std::move(array));
  return tensor;
}

Tensor Borrower::readTensor(nb::handle given, const Port& port) {
  const nb::object object = contentsOf(given);
  if (port.type == ElementType::String) {
    const nb::object flattened = helper("flatten_strings")(object, port.name);
    Tensor tensor(port.type, nb::cast<Shape>(flattened[0]));
    auto strings = tensor.strings().begin();
    for (const nb::handle item : flattened[1]) {
      const auto text = nb::borrow<nb::bytes>(item);
      *strings++ = {text.c_str(), text.size()};
    }
    return tensor;
  }

  const nb::dlpack::dtype dtype = dtypeOf(port.type);
  Array array;
  if (isNumpy(object) && nb::try_cast(object, array, false) && array.dtype() == dtype &&
      reinterpret_cast<uintptr_t>(array.data()) % array.itemsize() == 0) {
    return borrow(std::move(array), port);
  }
  if (nb::isinstance<Buffer>(object)) {
    const auto& buffer = nb::cast<const Buffer&>(object);
    return buffer.device.name() == device_.name() ? borrowBuffer(object, port) : buffer.read();
  }
  const nb::object dense = helper("readable")(object, port.name, nameOf(port.type));
  if (!nb::try_cast(dense, array, false)) refuse(port, "must be contiguous, in row-major order");
  // The helper has checked a NumPy array's type.
  if (!isNumpy(dense) && array.dtype() != dtype)
    refuse(port, "must hold " + std::string(nameOf(port.type)));
  return borrow(std::move(array), port);
}

Value Borrower::read(nb::handle given, const Port& port) {
  if (!port.optional && !port.sequence) return readTensor(given, port);
  const nb::object object = contentsOf(given);
  if (object.is_none() && port.optional) return {};
  if (!port.sequence) return readTensor(object, port);
  Sequence sequence;
  for (const nb::handle item : object) sequence.push_back(readTensor(item, port));
  return sequence;
}

Tensor Borrower::writable(nb::handle given, const Port& port) {
  const nb::object object = contentsOf(given);
  if (nb::isinstance<Buffer>(object)) {
    if (nb::cast<const Buffer&>(object).device.name() != device_.name())
      refuseDevice(port, device_);
    return borrowBuffer(object, port);
  }
  const nb::object exported = helper("writable")(object, port.name, nameOf(port.type));
  nb::ndarray<nb::c_contig> array;
  if (!nb::try_cast(exported, array, false))
    refuse(port, "must be writable and contiguous, in row-major order");
  if (!isNumpy(exported) && array.dtype() != dtypeOf(port.type))
    refuse(port, "must hold " + std::string(nameOf(port.type)));
  return borrow(Array(array), port);
}

void Borrower::waitForMakers() const {
  if (someDeviceByte_ == nullptr) return;
  // Each maker has ordered CUDA's legacy default stream after its work, and a copy follows that.
  uint8_t byte = 0;
  device_.copy(Tensor::borrow(ElementType::UInt8, {}, someDeviceByte_, Location::Device),
               Tensor::borrow(ElementType::UInt8, {}, &byte));
}

nb::object toNumpy(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return arrayOf(*tensor);
  if (std::holds_alternative<std::monostate>(value)) return nb::none();
  nb::list arrays;
  for (const Tensor& tensor : std::get<Sequence>(value)) arrays.append(arrayOf(tensor));
  return arrays;
}

nb::object toDlpack(nb::handle buffer) {
  const auto& [device, tensor, lender] = nb::cast<const Buffer&>(buffer);
  const nb::dlpack::dtype dtype = dtypeOf(tensor.type());
  if (tensor.location() != Location::Device)
    return share<nb::array_api>(tensor, buffer, dtype, nb::device::cpu::value, 0);
  const int ordinal = cudaOrdinalOf(device);
  if (ordinal < 0) throw Error(ErrorKind::Unsupported, "DLPack is for the CPU and CUDA devices");
  return share<nb::array_api>(tensor, buffer, dtype, nb::device::cuda::value, ordinal);
}

}  // namespace smalti::python
