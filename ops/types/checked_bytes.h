#pragma once

#include <cstdint>
#include <span>

#include "ops/types/element_type.h"

namespace smalti::internal::inline ops {

/// Of a tensor of that shape. Throws, as Tensor's constructors do, if there can be none.
int64_t checkedBytes(ElementType type, std::span<const int64_t> shape);

}  // namespace smalti::internal::inline ops
