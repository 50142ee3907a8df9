#pragma once

// From the flags to the library's options.

#include "cli/arguments/arguments.h"

namespace smalti::cli {

/// What the --shape flags say.
std::map<std::string, std::vector<Range>> shapesOf(const Arguments& arguments);

/// Reads the samples, and starts the tuning log, if those are asked for.
Options optionsOf(const Arguments& arguments);

/// Says which device "auto" chose, and why.
void announceDevice(const Arguments& arguments, const Model& model);

}  // namespace smalti::cli
