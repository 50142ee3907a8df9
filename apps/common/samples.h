#pragma once

// A folder of typical inputs. A sample is a file, for a model of one input, or a folder with a file
// for each input: NAME.npy, NAME.png and so on, or input_K.pb as in ONNX's tests. For one input, a
// folder of images is so many samples, as a class of ImageNet is. Other files are passed over.

#include "image.h"

namespace smalti {

/// In the order of their names. Throws if there is none.
std::vector<std::filesystem::path> findSamples(const std::filesystem::path& folder,
                                               const std::vector<Port>& ports);

/// A tensor for each port.
std::vector<Tensor> readSample(const std::filesystem::path& sample, const std::vector<Port>& ports,
                               const ImageFlags& images);

}  // namespace smalti
