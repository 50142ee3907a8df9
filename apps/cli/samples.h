#pragma once

#include <smalti/tensor.h>

#include "arguments.h"

namespace smalti::cli {

using Samples = std::vector<std::vector<Tensor>>;

/// The inputs of `arguments.model` in a folder, in the order of their names; none if `folder` is
/// empty. A sample is a file, for a model of one input, or a folder with a file for each input:
/// NAME.npy, NAME.png and so on, or input_K.pb as in ONNX's tests. For one input, a folder of
/// images is so many samples. Other files are passed over.
Samples samplesIn(const std::string& folder, const Arguments& arguments);

}  // namespace smalti::cli
