#pragma once

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::engine {

/// Throws if a decoder's attention lets a token of a prompt see the next. Its graph for one token
/// would then compute another model.
void checkCausality(const importers::OnnxModel& model);

}  // namespace smalti::internal::engine
