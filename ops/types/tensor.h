#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ops/types/element_type.h"

namespace smalti::internal::inline ops {

/// A dense row-major array in host memory. Copies share the elements.
class Tensor {
 public:
  Tensor() = default;
  /// Allocates zeroed elements, aligned to 64 bytes.
  Tensor(ElementType type, std::vector<int64_t> shape);
  /// Refers to `data`, aligned to one element, which the pointer keeps alive: a mapped file, say.
  Tensor(ElementType type, std::vector<int64_t> shape, std::shared_ptr<std::byte> data);

  ElementType type() const { return type_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  int64_t elements() const;
  int64_t bytes() const { return elements() * bytesOf(type_); }
  std::byte* data() const { return data_.get(); }

  template <class Element>
  std::span<Element> as() const {
    return {reinterpret_cast<Element*>(data_.get()), static_cast<size_t>(elements())};
  }

  /// Element `position` in row-major order, converted; for small tensors and tests.
  double realAt(int64_t position) const;
  int64_t integerAt(int64_t position) const;
  void set(int64_t position, double value);

 private:
  ElementType type_ = ElementType::Float32;
  std::vector<int64_t> shape_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace smalti::internal::inline ops
