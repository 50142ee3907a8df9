#pragma once

// From the files and numbers that the command line names to a model's inputs.

#include "cli/arguments/arguments.h"
#include "common/inputs.h"

namespace smalti::cli {

/// What the -i flags give each port: named ones by name, and the rest in order.
using Assignment = std::vector<std::optional<std::string>>;
Assignment assignInputs(const std::vector<std::string>& flags, const std::vector<Port>& ports);

/// A file, or a literal.
Value readGiven(const std::string& text, const Port& port, const ImageFlags& images);

/// Whether a word of the command line stands for many samples: a folder, or "-" for a list.
bool isManySamples(const std::string& word);

[[noreturn]] void refuseMissing(const Port& port);

enum class IfMissing { Refuse, MakeUp };

/// A value for each port, from the -i flags. An optional one that is not given is absent.
std::vector<Value> valuesOf(const Arguments& arguments, const std::vector<Port>& ports,
                            IfMissing ifMissing);
/// Refuses any that is not a tensor.
std::vector<Tensor> tensorsFor(const std::vector<Port>& ports, const std::vector<Value>& values);
/// From the -i flags, for a command that takes only tensors and makes up those that are missing.
std::vector<Tensor> inputsOf(const Arguments& arguments, const std::vector<Port>& ports);
/// The same for a run that is to be timed, where no made-up value may choose what runs.
std::vector<Tensor> inputsToTime(const Arguments& arguments, const Model& model);

/// What the --pin flags give.
std::map<std::string, Tensor> pinsOf(const Arguments& arguments);

using Samples = std::vector<std::vector<Tensor>>;

/// The samples of `arguments.model` in a folder, and their inputs; none if `folder` is empty.
std::vector<std::string> sampleNamesIn(const std::string& folder, const Arguments& arguments);
Samples samplesIn(const std::string& folder, const Arguments& arguments);

/// Whether any input or sample is an image, or may turn out to be one.
bool readsImages(const Arguments& arguments);

}  // namespace smalti::cli
