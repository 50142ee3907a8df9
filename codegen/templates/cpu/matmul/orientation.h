#pragma once

// Which of a GEMM's axes are its batch, its rows and its columns, given how its operands lie.

#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen::cpu {

/// Orders each list of axes as memory does, so that flattening it leaves a plain stride.
Contract inMemoryOrder(const Problem& problem, Contract contract);

/// Whether a left operand that lies in planes of so many rows is multiplied as it lies, with
/// vectors along the rows, however the results are stored.
bool takesPlanes(const Contract& contract, double rows);

/// Where results are stored along the rows, as a convolution's are in NCHW, or the left operand
/// lies that way, each run of rows becomes a matrix of its own, so that a tile's rows are
/// neighbours. If both hold, or the results are the fewer to transpose, the operands change places.
Contract oriented(const Problem& problem, Contract contract);

}  // namespace smalti::internal::codegen::cpu
