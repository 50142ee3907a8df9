#pragma once

// NumPy's .npy format, versions 1 to 3.

#include <string>

#include "ops/types/tensor.h"

namespace smalti::internal::engine {

/// Takes either order and byte order. Long doubles become Float64, and complex numbers their real
/// type, if no value changes.
ops::Tensor readNpy(const std::string& path);

/// BFloat16, which NumPy lacks, is written as Float32.
void writeNpy(const std::string& path, const ops::Tensor& tensor);

}  // namespace smalti::internal::engine
