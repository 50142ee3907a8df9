#pragma once

#include <string>
#include <vector>

#include "engine/compiler/fusion/lower_graph.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::engine {

/// Elements that differ from each other: floats in (-1, 1), and integers that are 0 or 1.
Tensor randomTensor(ElementType type, const std::vector<int64_t>& shape, unsigned seed);

/// The kernels' anchors in order, as in "contract reductions".
std::string anchorsOf(const FusedModel& model);

std::string toString(const FusedModel& model);

/// Evaluates the kernels of `model` with the interpreter, on random inputs, and compares with
/// `graph` by relative L2 error. It also fails if a buffer is read before it is complete, or an
/// element is not stored exactly once.
void expectSameResults(const Graph& graph, const FusedModel& model, const SymbolValues& symbols,
                       double tolerance);

/// The same comparison for the code that the engine generates for this machine's CPU.
void expectSameResultsOnCpu(const Graph& graph, const SymbolValues& symbols, double tolerance);

}  // namespace smalti::internal::engine
