#pragma once

// How messages spell tensors, ports and sizes.

#include <smalti/value.h>

namespace smalti {

/// "float32[1,1000]"
std::string describe(const Tensor& tensor);
/// "float32[batch=1..64,1000]"
std::string describe(const Port& port);
std::string describe(const Value& value);
/// "9.6 MB"
std::string describeBytes(int64_t bytes);

}  // namespace smalti
