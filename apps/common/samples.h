#pragma once

// A folder of inputs. A sample is a folder with a file for each input: NAME.npy, NAME.png and so
// on, or input_K.pb as in ONNX's tests. If the model needs only one input, it may also be a file.
// Any other folder is searched in its turn, as a class of ImageNet is. Other files are passed over.

#include "image.h"

namespace smalti {

/// What becomes of an image in a format that Smalti does not decode, such as GIF, or of one beside
/// an image that has an input's name. Calibration can do without it, and a job cannot.
enum class StrayImages { PassedOver, Listed };

/// In the order of their names. Throws if there is none.
std::vector<std::string> findSamples(const std::filesystem::path& folder,
                                     const std::vector<Port>& ports,
                                     StrayImages strays = StrayImages::PassedOver);

/// A sample's file for each port; empty for an optional one that it leaves out.
std::vector<std::string> filesOfSample(const std::string& sample, const std::vector<Port>& ports);

/// A tensor for each port.
std::vector<Tensor> readSample(const std::string& sample, const std::vector<Port>& ports,
                               const ImageFlags& images);

}  // namespace smalti
