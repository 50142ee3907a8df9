#pragma once

#include "cli/arguments/arguments.h"

namespace smalti::cli {

Exit run(const Arguments& arguments);
Exit bench(const Arguments& arguments);
Exit verify(const Arguments& arguments);
Exit inspect(const Arguments& arguments);
Exit build(const Arguments& arguments);
Exit quantize(const Arguments& arguments);
Exit compare(const Arguments& arguments);

}  // namespace smalti::cli
