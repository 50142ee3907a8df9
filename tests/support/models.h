#pragma once

// Small models for tests, in ONNX's text syntax, with seeded data.
//
//   Graph graph = modelOf("(float[n,64] x, float[64,8] W) => (float[] y) { y = MatMul(x, W) }");
//   std::vector<Tensor> inputs = inputsFor(graph, {{"n", 5}});

#include <string>
#include <string_view>
#include <vector>

#include "ops/expr/index_algebra.h"
#include "ops/graph/graph.h"

namespace smalti::internal::tests {

/// `text` is a graph from its inputs on. An input whose name starts with a capital
/// becomes a weight. Weights keep activations near unit size: a matrix is scaled for its first
/// dimension, a filter for all but its first, and a vector is centred on zero, or on one if its
/// name starts with Scale or Variance.
ops::Graph modelOf(std::string_view text, int opset = 20);

/// Floats have unit variance, integers lie in [0, 8), and three Bools in four are true.
std::vector<ops::Tensor> inputsFor(const ops::Graph& graph, const ops::SymbolValues& sizes = {});

/// Says how `actual` differs from `expected`, or nothing if it is close enough: the relative L2
/// error is at most `tolerance`, and no one element is off by ten times that, relative to its own
/// size plus the typical size. Integers, infinities and NaNs must match exactly.
std::string difference(const ops::Tensor& actual, const ops::Tensor& expected, double tolerance);

/// What a few layers may lose when products round their operands to `precision`.
double toleranceOf(ops::ElementType precision);

}  // namespace smalti::internal::tests
