#pragma once

#include <variant>

#include "smalti/model.h"

namespace smalti {

using Sequence = std::vector<Tensor>;

/// What any port takes or gives. An optional port has std::monostate where it has no value.
using Value = std::variant<std::monostate, Tensor, Sequence>;

/// Reads what Tensor::read does, or for a port that is a sequence or optional, an ONNX
/// SequenceProto or OptionalProto.
SMALTI_API Value readValue(const std::filesystem::path& path, const Port& port);

}  // namespace smalti
