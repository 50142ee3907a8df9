#pragma once

#include <smalti/model.h>

#include "arguments.h"

namespace smalti::cli {

/// Starts the tuning log, if one is asked for.
Options optionsOf(const Arguments& arguments);

/// Says which device "auto" chose.
void announceDevice(const Arguments& arguments, const std::string& device);

}  // namespace smalti::cli
