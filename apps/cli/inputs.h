#pragma once

// From the files that the command line names to a model's inputs.

#include <smalti/value.h>

#include "arguments.h"

namespace smalti::cli {

bool isFloat(ElementType type);

/// A .npy, .pb or image file, converted for the port.
Value readInput(const std::string& path, const Port& port, const Arguments& arguments);
/// Refuses a sequence or an empty optional.
Tensor tensorFor(const Port& port, const Value& value);

enum class IfMissing { Refuse, MakeUp };

/// A value for each port, from the -i flags: named ones by name, and the rest in order. An optional
/// one that is not given is absent.
std::vector<Value> valuesOf(const Arguments& arguments, const std::vector<Port>& ports,
                            IfMissing ifMissing);
/// The same, for a command that takes only tensors, and makes up those that are missing.
std::vector<Tensor> inputsOf(const Arguments& arguments, const std::vector<Port>& ports);

/// `known`, and a size for each other named dimension: the top of its range, or if it has none, 1
/// for a first dimension and 128 for any other.
std::map<std::string, int64_t> typicalSizes(const std::vector<Port>& ports,
                                            std::map<std::string, int64_t> known = {});

using Samples = std::vector<std::vector<Tensor>>;

/// The inputs of `arguments.model` in a folder, in the order of their names; none if `folder` is
/// empty. A sample is a file, for a model of one input, or a folder with a file for each input:
/// NAME.npy, NAME.png and so on, or input_K.pb as in ONNX's tests. For one input, a folder of
/// images is so many samples. Other files are passed over.
Samples samplesIn(const std::string& folder, const Arguments& arguments);

/// By its first bytes, or else by its name, so that a damaged image is reported as one.
bool isImage(const std::string& path);
/// The same, but for the formats that Smalti does not decode.
bool isImageToRead(const std::string& path);

/// An image file as a tensor for `port`, whose channels may come first or last. It is resized to
/// the port. Floats are scaled to 0..1 and normalised, and integers keep the file's levels, but for
/// the 16 bits that uint8 cannot hold.
Tensor readImage(const std::string& path, const Port& port, const Arguments& arguments);

/// Whether any input or sample is an image.
bool readsImages(const Arguments& arguments);

}  // namespace smalti::cli
