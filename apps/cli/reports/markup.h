#pragma once

// What the parts of the plan's page share.

#include <smalti/tools.h>

namespace smalti::cli {

/// As text in HTML, or in an attribute.
std::string escape(std::string_view text);

/// The first word of its summary, which is also its class in the style sheet.
std::string kindOf(const KernelReport& kernel);

/// "12.3 µs"
std::string describeSeconds(double seconds);

/// An SVG element with a box for each kernel, and an edge from each result to its readers.
std::string planGraph(const PlanReport& plan);

}  // namespace smalti::cli
