#include "ops/types/tensor.h"

#include <utility>

#include "ops/support/memory.h"
#include "ops/types/checked_bytes.h"
#include "ops/types/native_type.h"

namespace smalti::internal::inline ops {

Tensor::Tensor(ElementType type, std::vector<int64_t> shape)
    : Tensor(type, std::move(shape), nullptr) {
  constexpr int64_t alignment = 64;
  data_ = allocateZeros(bytes(), alignment);
}

Tensor::Tensor(ElementType type, std::vector<int64_t> shape, std::shared_ptr<std::byte> data)
    : type_(type), shape_(std::move(shape)), data_(std::move(data)) {
  checkedBytes(type_, shape_);
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (int64_t size : shape_) count *= size;
  return count;
}

double Tensor::realAt(int64_t position) const {
  return withNativeType(type_, [&]<class T>(T) { return convert<double>(as<T>()[position]); });
}

int64_t Tensor::integerAt(int64_t position) const {
  return withNativeType(type_, [&]<class T>(T) { return convert<int64_t>(as<T>()[position]); });
}

void Tensor::set(int64_t position, double value) {
  if (type_ == ElementType::Bool) value = value != 0;
  withNativeType(type_, [&]<class T>(T) { as<T>()[position] = convert<T>(value); });
}

}  // namespace smalti::internal::inline ops
