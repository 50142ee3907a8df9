#pragma once

#include "ops/types/tensor.h"

#include <string>

namespace smalti::internal::engine {

/// `tensor` with elements of `type`. It is an InvalidInput error for any value to change.
ops::Tensor convertExactly(const ops::Tensor& tensor, ops::ElementType type);

/// |actual - expected| / |expected|, over elements that are not the same infinity or both NaN.
/// Infinite if the shapes differ or any other element is not finite.
double relativeError(const ops::Tensor& actual, const ops::Tensor& expected);

// NumPy's .npy format, versions 1 to 3.

/// Takes either order and byte order. Long doubles become Float64, and complex numbers their real
/// type, if no value changes.
ops::Tensor readNpy(const std::string& path);

/// BFloat16, which NumPy lacks, is written as Float32.
void writeNpy(const std::string& path, const ops::Tensor& tensor);

}  // namespace smalti::internal::engine
