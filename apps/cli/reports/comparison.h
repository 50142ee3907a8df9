#pragma once

// How `compare` and `quantize` show one model against another.

#include <smalti/compare.h>

namespace smalti::cli {

/// "output: relative L2 error 2.7e-02, lowest cosine 0.9992"
std::string describeError(const OutputError& error);

/// The outputs, the worst samples, those whose answer changed, and the nodes.
void printComparison(const ComparisonReport& report);

}  // namespace smalti::cli
