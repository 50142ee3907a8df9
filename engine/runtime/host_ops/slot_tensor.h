#pragma once

#include "engine/runtime/executor/tensor_view.h"
#include "engine/runtime/host_ops/recycler.h"

namespace smalti::internal::engine {

/// A tensor as a run passes it around. It differs from an ops::Tensor in that to make or copy one
/// takes only recycled memory. To convert between the two allocates.
class SlotTensor {
 public:
  SlotTensor() = default;
  SlotTensor(ops::ElementType type, std::span<const int64_t> shape, std::shared_ptr<std::byte> data)
      : type_(type), shape_(shape.begin(), shape.end()), data_(std::move(data)) {}
  /// In host memory, with no defined contents.
  SlotTensor(ops::ElementType type, std::span<const int64_t> shape);
  /// It does not keep the view's memory alive.
  explicit SlotTensor(const TensorView& view)
      : SlotTensor(view.type, view.shape, {std::shared_ptr<std::byte>(), view.data}) {}

  SlotTensor(const ops::Tensor& tensor);
  operator ops::Tensor() const { return {type_, {shape_.begin(), shape_.end()}, data_}; }

  ops::ElementType type() const { return type_; }
  std::span<const int64_t> shape() const { return shape_; }
  std::byte* data() const { return data_.get(); }
  int64_t bytes() const { return TensorView{type_, shape_}.bytes(); }
  int64_t elements() const { return bytes() / bytesOf(type_); }

  /// A scalar that refers to one element, to read or set it. It allocates nothing.
  ops::Tensor element(int64_t position) const {
    return borrow({type_, {}, data() + position * bytesOf(type_)});
  }

 private:
  ops::ElementType type_ = ops::ElementType::Float32;
  RecycledList<int64_t> shape_;
  std::shared_ptr<std::byte> data_;
};

inline TensorView viewOf(const SlotTensor& tensor, bool onDevice = false) {
  return {tensor.type(), tensor.shape(), tensor.data(), onDevice};
}

}  // namespace smalti::internal::engine
