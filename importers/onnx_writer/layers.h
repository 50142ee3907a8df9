#pragma once

// A model as the parts whose precision can be chosen one by one.

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::importers {

/// A MatMul, Gemm, Conv or ConvTranspose, and the nodes that stay float32 if it does.
struct Layer {
  std::string node;  ///< As messages spell it
  /// Itself, and the nodes of other kinds that come after it and before the next layer. The first
  /// layer also has those that come after none.
  std::set<std::string> members;
};

/// In the model's order, outside subgraphs.
std::vector<Layer> layersOf(const OnnxModel& model);

/// A model in which each run chooses the nodes that are rounded.
struct SwitchedModel {
  /// Its inputs are the original's, and then a Bool scalar for each of `nodes`: true rounds it.
  OnnxModel model;
  std::vector<std::string> nodes;
};

/// Each layer can round its operands to floats of `digits` significant bits.
SwitchedModel withRoundedOperands(const OnnxModel& model, int digits);

}  // namespace smalti::internal::importers
