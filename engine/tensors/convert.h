#pragma once

#include "ops/types/tensor.h"

namespace smalti::internal::engine {

/// `tensor` with elements of `type`. It is an InvalidInput error for any value to change.
ops::Tensor convertExactly(const ops::Tensor& tensor, ops::ElementType type);

/// |actual - expected| / |expected|, over elements that are not the same infinity or both NaN.
/// Infinite if the shapes differ or any other element is not finite.
double relativeError(const ops::Tensor& actual, const ops::Tensor& expected);

}  // namespace smalti::internal::engine
