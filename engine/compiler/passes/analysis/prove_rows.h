#pragma once

#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// Whether every port's first dimension is one symbol, the number of rows, and each row of the
/// outputs is the same function of that row of the inputs, whatever the number of rows. Sound and
/// not complete: false only means that no proof was found.
bool proveRowsIndependent(ops::Graph graph);

}  // namespace smalti::internal::engine
