#pragma once

#include "arguments.h"

namespace smalti::cli {

Exit run(const Arguments& arguments);
Exit bench(const Arguments& arguments);
Exit verify(const Arguments& arguments);
Exit inspect(const Arguments& arguments);
Exit build(const Arguments& arguments);
Exit quantize(const Arguments& arguments);
Exit compare(const Arguments& arguments);

/// What the --shape flags say.
std::map<std::string, std::vector<Range>> shapesOf(const Arguments& arguments);

/// Reads the samples, and starts the tuning log, if those are asked for.
Options optionsOf(const Arguments& arguments);

/// Says which device "auto" chose, and why.
void announceDevice(const Arguments& arguments, const Model& model);

}  // namespace smalti::cli
