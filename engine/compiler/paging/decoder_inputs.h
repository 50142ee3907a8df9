#pragma once

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

enum class InputRole : uint8_t {
  Tokens,
  Mask,
  Positions,
  Wanted,  ///< Which of the tokens get logits
  Past,
};

/// What an integer input means is for its caller to know, and no structure tells positions from,
/// say, token types. Exporters use the names that Hugging Face's models and
/// onnxruntime-genai do.
InputRole roleOf(const std::string& name);

/// The graph for one sequence, with `length` new tokens after a `past` within those limits. Throws
/// unless the model's inputs are a decoder's.
Graph importDecoder(const importers::OnnxModel& model, Bounds past, int64_t length);

}  // namespace smalti::internal::engine
