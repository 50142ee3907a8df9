#pragma once

#include <smalti/tools.h>

namespace smalti::cli {

/// "54 kernels in 2 streams for sm_90a at batch=1"
std::string describePlan(const PlanReport& plan);
/// The sizes of the weights and the arena.
std::string describeMemory(const PlanReport& plan);

/// Every kernel with its nodes, and every refused fusion.
std::string planText(const PlanReport& plan);
/// A table of a profiled plan's kernels.
std::string profileText(const PlanReport& plan);

}  // namespace smalti::cli
