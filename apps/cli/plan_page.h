#pragma once

#include <smalti/tools.h>

namespace smalti::cli {

/// An HTML page that needs no other file and runs no script: the streams and the arena as drawings
/// over the kernels' order, and the fused groups as a table.
std::string planPage(const PlanReport& plan, const std::string& title);

}  // namespace smalti::cli
