#pragma once

// Between Python's arrays and Smalti's tensors. All of it needs the GIL.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <smalti/smalti.h>

namespace smalti::python {

namespace nb = nanobind;

/// A tensor in the memory of a device.
struct Buffer {
  /// In a capsule of DLPack's.
  static Buffer adopt(const Device& device, nb::handle capsule);

  /// A copy, in host memory.
  Tensor read() const;
  void write(nb::handle object) const;

  Device device;
  Tensor tensor;
  nb::ndarray<nb::c_contig> lender;  ///< If the memory is another library's
};

/// The inverse of nameOf.
ElementType typeNamed(std::string_view name);

/// Turns a call's arguments into tensors, and keeps the memory that they borrow alive.
class Borrower {
 public:
  explicit Borrower(const Device& device) : device_(device) {}

  /// Copies only what is not a dense array already.
  Value read(nb::handle given, const Port& port);
  Tensor readTensor(nb::handle given, const Port& port);
  /// Never copies, so that a run can write the caller's array.
  Tensor writable(nb::handle given, const Port& port);

  /// Returns when the arrays' makers have finished with them on the GPU. It needs no GIL.
  void waitForMakers() const;

 private:
  using Array = nb::ndarray<nb::ro, nb::c_contig>;

  Tensor borrow(Array array, const Port& port);
  Tensor borrowBuffer(nb::handle buffer, const Port& port);

  const Device& device_;
  std::vector<Array> arrays_;
  std::vector<nb::object> buffers_;
  void* someDeviceByte_ = nullptr;
};

/// A NumPy array that shares the elements; a list of them for a sequence; or None.
nb::object toNumpy(const Value& value);

/// An object with `__dlpack__` that shares the elements of a Buffer, and keeps it alive.
nb::object toDlpack(nb::handle buffer);

}  // namespace smalti::python
