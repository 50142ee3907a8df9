#pragma once

#include "ops/types/tensor.h"

#include <string>

namespace smalti::internal::engine {

/// `tensor` with elements of `type`. It is an InvalidInput error for any value to change.
ops::Tensor convertExactly(const ops::Tensor& tensor, ops::ElementType type);

/// Sums of products over the elements of two tensors, except where both have the same infinity or a
/// NaN. `difference` and `actual` are infinite if the shapes differ or any other element is not
/// finite.
struct Moments {
  /// Squares. The type holds those of any float64.
  long double actual = 0, expected = 0, difference = 0;
  long double mixed = 0;  ///< Of `actual` times `expected`

  Moments& operator+=(const Moments& other);
  /// |actual - expected| / |expected|
  double relativeError() const;
  double cosine() const;
};

Moments momentsOf(const ops::Tensor& actual, const ops::Tensor& expected);
/// That of their moments.
double relativeError(const ops::Tensor& actual, const ops::Tensor& expected);

// NumPy's .npy format, versions 1 to 3.

/// Takes either order and byte order. Long doubles become Float64, and complex numbers their real
/// type, if no value changes.
ops::Tensor readNpy(const std::string& path);

/// All that comes before the elements, padded to `leastBytes` if it is shorter.
std::string npyHeader(ops::ElementType type, const std::vector<int64_t>& shape,
                      size_t leastBytes = 0);

/// BFloat16, which NumPy lacks, is written as Float32.
void writeNpy(const std::string& path, const ops::Tensor& tensor);

}  // namespace smalti::internal::engine
