#pragma once

#include <span>

#include "engine/runtime/plan/plan.h"

namespace smalti::internal::engine {

/// A guess at how a step runs on a GPU.
struct StepLoad {
  double microseconds;
  bool leavesRoom;  ///< Whether another step could run beside it without slowing either
};

/// Moves independent small steps to other streams, up to `mostStreams` in all, and adds the waits
/// that this needs. An edge between streams cannot be a dependent launch, so a plan stays on one
/// stream unless the overlap is worth more than that.
void assignStreams(Plan& plan, std::span<const StepLoad> loads, int mostStreams);

}  // namespace smalti::internal::engine
