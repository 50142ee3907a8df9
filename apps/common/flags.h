#pragma once

// The flags that the command line, the server and Python spell alike.

#include <smalti/quantize.h>

namespace smalti {

/// Adds "NAME=1x3x224x224" or "NAME=1..64x1..512", or throws.
void addShape(std::map<std::string, std::vector<Range>>& shapes, const std::string& flag);

/// "fp32", "tf32", "fp16" or "bf16"; empty if the flag is not given.
inline Precision precisionOf(const std::string& name) {
  return name == "fp16"   ? Precision::Float16
         : name == "bf16" ? Precision::BFloat16
         : name == "tf32" ? Precision::TensorFloat32
         : name == "fp32" ? Precision::Float32
                          : Precision::Default;
}

/// "int8", "fp8" or "int4"
inline QuantizedType quantizedTypeOf(const std::string& name) {
  return name == "int8"  ? QuantizedType::Int8
         : name == "fp8" ? QuantizedType::Float8
                         : QuantizedType::Int4;
}

}  // namespace smalti
