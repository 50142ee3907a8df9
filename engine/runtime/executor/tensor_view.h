#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/types/tensor.h"

namespace smalti::internal::engine {

/// A caller's dense row-major array.
struct TensorView {
  ops::ElementType type;
  std::span<const int64_t> shape;
  std::byte* data;
  bool onDevice = false;
  bool pinned = false;  ///< In host memory that the device can copy without the host's help

  int64_t bytes() const {
    int64_t size = bytesOf(type);
    for (const int64_t extent : shape) size *= extent;
    return size;
  }
  bool hasShape(std::span<const int64_t> other) const {
    // With a predicate, since to call memcmp takes longer than to compare so few.
    return std::ranges::equal(shape, other, [](int64_t a, int64_t b) { return a == b; });
  }
  bool overlapsAny(std::span<const TensorView> others) const {
    const int64_t size = bytes();
    for (const TensorView& other : others) {
      if (other.data < data + size && data < other.data + other.bytes()) return true;
    }
    return false;
  }
};

using TensorViews = std::span<const TensorView>;
using Shapes = std::vector<std::vector<int64_t>>;

inline TensorView viewOf(const ops::Tensor& tensor, bool onDevice = false) {
  return {tensor.type(), tensor.shape(), tensor.data(), onDevice};
}

/// A tensor that does not keep the view's memory alive.
inline ops::Tensor borrow(const TensorView& view) {
  return {
      view.type, {view.shape.begin(), view.shape.end()}, {std::shared_ptr<std::byte>(), view.data}};
}

inline Shapes shapesOf(TensorViews tensors) {
  Shapes shapes;
  for (const TensorView& tensor : tensors)
    shapes.emplace_back(tensor.shape.begin(), tensor.shape.end());
  return shapes;
}

}  // namespace smalti::internal::engine
