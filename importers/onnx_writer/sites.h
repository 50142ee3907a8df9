#pragma once

// Finds the nodes that the quantiser rewrites, and what they have in common.

#include "importers/onnx_writer/model_editor.h"
#include "importers/onnx_writer/weight_rounding.h"

namespace smalti::internal::importers {

/// A constant with a row for each output, or for each entry of a table. It is rounded and stored
/// once, however many nodes read it.
struct SharedWeight {
  Tensor stored;
  bool isTransposed = false;     ///< Whether the rows are the constant's columns
  std::vector<int> activations;  ///< That multiply it; none for a table

  Matrix<float> matrix() const;
};

/// What multiplies one or more weights, and what the samples have shown of each of its channels. A
/// Conv's input counts as one channel.
struct Activation {
  std::string name;
  ElementType type;
  bool isImage;
  /// Equal for activations that multiply one weight, and so on from those.
  int family;
  std::vector<float> low, high, energy;
};

/// A node that is to be quantised.
struct Site {
  int weight;
  int activation = -1;  ///< None for a Gather
  /// Whether the node takes its weight as [depth, outputs] rather than [outputs, depth...].
  bool isDepthFirst = false;
  Integers shape;  ///< Of the weight, as the node takes it
};

struct Sites {
  std::map<int, Site> byPosition;  ///< Of the node in the graph
  std::vector<SharedWeight> weights;
  std::vector<Activation> activations;
  /// The nodes that read a weight, as messages spell them.
  std::vector<std::string> quantised, kept;
};

Sites findSites(const ModelEditor& editor, WeightFormat format,
                const std::set<std::string>& spared);

}  // namespace smalti::internal::importers
