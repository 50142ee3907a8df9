#pragma once

#include <smalti/model.h>

#include "arguments.h"

namespace smalti::cli {

enum class IfMissing { Refuse, MakeUp };

/// A tensor for each port, from the -i flags: named ones by name, and the rest in order.
std::vector<Tensor> inputsOf(const Arguments& arguments, const std::vector<Port>& ports,
                             IfMissing ifMissing);

/// `known`, and a size for each other named dimension: the top of its range, or if it has none, 1
/// for a first dimension and 128 for any other.
std::map<std::string, int64_t> typicalSizes(const std::vector<Port>& ports,
                                            std::map<std::string, int64_t> known = {});

}  // namespace smalti::cli
