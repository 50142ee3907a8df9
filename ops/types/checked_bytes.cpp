#include "ops/types/checked_bytes.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "ops/support/error.h"

namespace smalti::internal::inline ops {

int64_t checkedBytes(ElementType type, std::span<const int64_t> shape) {
  /// 256 TB: more than any machine holds, and far from overflowing an offset.
  constexpr int64_t byteLimit = int64_t{1} << 48;
  const auto refuse = [&](std::string_view fault) {
    invalidInput("tensor {}[{}] {}", nameOf(type), fmt::join(shape, ","), fault);
  };
  int64_t bytes = bytesOf(type);
  bool isEmpty = false;
  for (const int64_t size : shape) {
    if (size < 0) refuse("has a negative dimension");
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) || bytes > byteLimit)
      refuse("is too large");
    isEmpty |= size == 0;
  }
  return isEmpty ? 0 : bytes;
}

}  // namespace smalti::internal::inline ops
