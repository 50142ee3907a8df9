#pragma once

#include <smalti/model.h>

#include "arguments.h"

namespace smalti::cli {

/// Starts the tuning log, if one is asked for.
Options optionsOf(const Arguments& arguments);

/// Says which device "auto" chose, and why.
void announceDevice(const Arguments& arguments, const Model& model);

}  // namespace smalti::cli
