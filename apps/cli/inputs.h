#pragma once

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
/// The same, for a command that takes only tensors.
std::vector<Tensor> inputsOf(const Arguments& arguments, const std::vector<Port>& ports,
                             IfMissing ifMissing);

/// `known`, and a size for each other named dimension: the top of its range, or if it has none, 1
/// for a first dimension and 128 for any other.
std::map<std::string, int64_t> typicalSizes(const std::vector<Port>& ports,
                                            std::map<std::string, int64_t> known = {});

}  // namespace smalti::cli
