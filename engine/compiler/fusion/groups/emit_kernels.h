#pragma once

#include <vector>

#include "engine/compiler/fusion/groups/group.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

/// One Kernel for each group, which stores the members that are read outside it.
std::vector<codegen::Kernel> emitKernels(const Graph& graph, const std::vector<Group>& groups,
                                         const Arithmetic& arithmetic);

}  // namespace smalti::internal::engine
