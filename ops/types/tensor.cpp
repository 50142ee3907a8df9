#include "ops/types/tensor.h"

#include <fmt/ranges.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>

#include "ops/support/error.h"
#include "ops/types/native_type.h"

namespace smalti::internal::inline ops {
namespace {

constexpr int64_t alignment = 64;
/// 256 TB: more than any machine holds, and far from overflowing an offset.
constexpr int64_t byteLimit = int64_t{1} << 48;

std::string describe(ElementType type, const std::vector<int64_t>& shape) {
  return fmt::format("{}[{}]", nameOf(type), fmt::join(shape, ","));
}

void checkShape(ElementType type, const std::vector<int64_t>& shape) {
  int64_t bytes = bytesOf(type);
  for (int64_t size : shape) {
    if (size < 0) invalidInput("tensor {} has a negative dimension", describe(type, shape));
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) || bytes > byteLimit) {
      invalidInput("tensor {} is too large", describe(type, shape));
    }
  }
}

/// Faulting in a large tensor 4 KB at a time takes as long as computing it.
void preferHugePages(std::byte* block, int64_t bytes) {
  constexpr int64_t hugePage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(block) % hugePage;
  if (bytes - skipped < hugePage) return;
  madvise(block + skipped, (bytes - skipped) / hugePage * hugePage, MADV_HUGEPAGE);
}

}  // namespace

Tensor::Tensor(ElementType type, std::vector<int64_t> shape)
    : Tensor(type, std::move(shape), nullptr) {
  // calloc gets large blocks from the system already zeroed, so they are not written twice.
  auto* block = static_cast<std::byte*>(std::calloc(bytes() + alignment, 1));
  if (!block) internalError("out of memory for tensor {}", describe(type_, shape_));
  preferHugePages(block, bytes());
  const auto skipped = -reinterpret_cast<uintptr_t>(block) % alignment;
  data_.reset(block + skipped, [block](std::byte*) { std::free(block); });
}

Tensor::Tensor(ElementType type, std::vector<int64_t> shape, std::shared_ptr<std::byte> data)
    : type_(type), shape_(std::move(shape)), data_(std::move(data)) {
  checkShape(type_, shape_);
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
