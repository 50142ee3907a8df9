#pragma once

#include <string>
#include <vector>

#include "ops/expr/index_algebra.h"
#include "ops/graph/graph.h"

namespace smalti::internal::tests {

struct Case {
  std::string name;
  std::string model;  ///< As modelOf takes it
  /// The symbols' values in each run.
  std::vector<ops::SymbolValues> sizes = {{}};
  /// In place of `model`, for what is only part of an ONNX operator.
  ops::Graph (*build)() = nullptr;

  ops::Graph graph() const;
};

/// A zero point is named for its type and value: u0, u37, u128, s0, s6 or lowest; f0 is a float8.
std::string quantisedDense(std::string_view rows, int depth, int columns,
                           std::string_view inputZero, std::string_view weightZero);
/// A residual block, with every tensor quantised.
std::string quantisedBlock(std::string_view images, int channels, int width, std::string_view zero,
                           std::string_view attributes = "pads = [1,1,1,1]");

std::string quantisedGroups(int channels, int groups, int features, int taps,
                            std::string_view weightZero);
/// Two matmuls and a residual connection.
std::string quantisedMlp(std::string_view rows, int depth, int hidden, std::string_view zero);
/// A 1x1 convolution of codes times a gate for each channel, as in squeeze-and-excite.
std::string quantisedGate(std::string_view images, int channels, std::string_view zero);
/// A 1x1 convolution, a depthwise one, and the means of that.
std::string quantisedExpansion(int images);
/// A convolution, and a max pooling of its codes.
std::string quantisedPooling();
/// A convolution, and the means of its planes.
std::string quantisedMeans();
std::string float8Residual();
/// Its queries and keys are float8.
std::string float8Attention(std::string_view length, int depth);

/// Those of the small cases that multiply bytes.
std::vector<Case> quantisedCases();

/// Small enough to emulate, with sizes that leave partial tiles.
const std::vector<Case>& smallCases();

/// The main templates at the sizes of real networks; these are only compiled.
const std::vector<Case>& largeCases();

}  // namespace smalti::internal::tests
