#pragma once

#include "codegen/target/target.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// A model with tied embeddings gathers rows from the matrix of codes that its last matmul
/// multiplies by. On a CPU, this lays out such a matrix as the matmul would pack it, and makes the
/// graphs read that, so that the weight store needs no second copy. The results stay the same.
void shareTiedCodes(Graph& trunk, Graph& head, const codegen::Target& target);

}  // namespace smalti::internal::engine
