#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "smalti/error.h"

namespace smalti {

enum class ElementType {
  Bool,  ///< A byte that is 0 or 1
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  String,  ///< In host memory only: see Tensor::strings
};

/// As NumPy spells it: "float32".
SMALTI_API std::string_view nameOf(ElementType type);

/// The element type that a C++ arithmetic type holds.
template <class Element>
  requires std::is_arithmetic_v<Element> && (sizeof(Element) <= 8)
constexpr ElementType elementTypeOf() {
  using enum ElementType;
  constexpr size_t size = sizeof(Element);
  if (std::is_same_v<std::remove_cv_t<Element>, bool>) return Bool;
  if (std::is_floating_point_v<Element>) return size == 4 ? Float32 : Float64;
  if (std::is_signed_v<Element>)
    return size == 1 ? Int8 : size == 2 ? Int16 : size == 4 ? Int32 : Int64;
  return size == 1 ? UInt8 : size == 2 ? UInt16 : size == 4 ? UInt32 : UInt64;
}

using Shape = std::vector<int64_t>;

enum class Location {
  Host,
  Pinned,  ///< Page-locked host memory, which a GPU copies at full speed and by itself
  Device,  ///< The memory of the GPU that the model runs on
};

/// A dense row-major array. Copies share the elements.
class SMALTI_API Tensor {
 public:
  /// Allocates zeroed host memory. Device::allocate allocates a device's.
  Tensor(ElementType type, Shape shape);

  /// Refers to the caller's memory, which must outlive every use. It must be aligned to an element;
  /// aligned to 16 bytes, a run uses it in place.
  static Tensor borrow(ElementType type, Shape shape, void* data,
                       Location location = Location::Host);

  /// Reads a NumPy .npy file, or an ONNX TensorProto if the name ends in ".pb".
  static Tensor read(const std::filesystem::path& path);

  ElementType type() const;
  const Shape& shape() const;
  int64_t elements() const;
  int64_t bytes() const;
  Location location() const;
  void* data() const;

  // The rest are for tensors in host memory, pinned or not.

  /// Throws unless `Element` holds this tensor's type.
  template <class Element>
  std::span<Element> as() const {
    return {static_cast<Element*>(hostData(elementTypeOf<Element>())),
            static_cast<size_t>(elements())};
  }

  /// The elements of a String tensor, which has no `data` and no `bytes`.
  std::span<std::string> strings() const;

  /// One element of any other type, by its row-major position. `set` rounds.
  double at(int64_t position) const;
  void set(int64_t position, double value);

  /// The same values as `type`. Throws if any would change. Its own type shares the elements.
  Tensor convert(ElementType type) const;

  /// Writes a .npy file. NumPy has no BFloat16, so that is written as Float32. A name that ends in
  /// ".pb", which `read` would take for another format, is refused.
  void write(const std::filesystem::path& path) const;

 private:
  friend detail::Access;
  struct State;
  explicit Tensor(std::shared_ptr<State> state);
  void* hostData(ElementType type) const;

  std::shared_ptr<State> state_;
};

}  // namespace smalti
