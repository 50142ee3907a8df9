#pragma once

// What keeps a stranger's inputs from taking unbounded time or memory: see Settings::mayCompile and
// Settings::mostRunBytes.

#include "engine/support/settings.h"
#include "ops/expr/index_algebra.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// Throws if compiling is refused.
void admitCompilation(const Settings& settings);

/// Throws if a tensor that compiling `graph` may compute, from constants alone, is too large.
void admitConstants(const Settings& settings, const ops::Graph& graph);

/// Throws if the outputs at these sizes, and `arenaBytes`, are too large.
void admitRun(const Settings& settings, const ops::Graph& graph, const ops::SymbolValues& symbols,
              int64_t arenaBytes);

}  // namespace smalti::internal::engine
