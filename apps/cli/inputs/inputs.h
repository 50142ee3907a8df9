#pragma once

// From the files that the command line names to a model's inputs.

#include "cli/arguments/arguments.h"
#include "common/inputs.h"

namespace smalti::cli {

enum class IfMissing { Refuse, MakeUp };

/// A value for each port, from the -i flags: named ones by name, and the rest in order. An optional
/// one that is not given is absent.
std::vector<Value> valuesOf(const Arguments& arguments, const std::vector<Port>& ports,
                            IfMissing ifMissing);
/// The same, for a command that takes only tensors, and makes up those that are missing.
std::vector<Tensor> inputsOf(const Arguments& arguments, const std::vector<Port>& ports);

using Samples = std::vector<std::vector<Tensor>>;

/// The inputs of `arguments.model` in a folder of samples; none if `folder` is empty.
Samples samplesIn(const std::string& folder, const Arguments& arguments);

/// Whether any input or sample is an image.
bool readsImages(const Arguments& arguments);

}  // namespace smalti::cli
