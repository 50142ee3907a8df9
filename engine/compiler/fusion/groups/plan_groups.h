#pragma once

#include <vector>

#include "engine/compiler/fusion/groups/group.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

/// Puts every computed value in a group, and returns the groups in an order in which they can run.
std::vector<Group> planGroups(const Graph& graph, Refusals& refusals);

}  // namespace smalti::internal::engine
