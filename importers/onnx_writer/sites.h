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

  int64_t taps() const { return stored.elements() / (stored.shape()[0] * stored.shape()[1]); }
  Matrix<float> matrix() const;
};

/// What multiplies one or more weights or is handed over, and what the samples have shown of each
/// of its channels. An image counts as one channel.
struct Activation {
  std::string name;
  ElementType type;
  bool isImage;
  /// Equal for activations that multiply one weight, and so on from those.
  int family;
  std::vector<float> low, high, energy;
  bool isQueries = false;  ///< Of an attention
  int64_t width = 0;       ///< Their last dimension
};

/// A node that is to be quantised.
struct Site {
  int weight;
  int activation = -1;  ///< None for a Gather
  /// Whether the node takes its weight as [depth, outputs, taps...] rather than
  /// [outputs, depth, taps...].
  bool isDepthFirst = false;
  Integers shape;  ///< Of the weight, as the node takes it
};

/// An input of another node, which reads it as codes: see handovers.h.
struct Handover {
  int position;  ///< Of the node
  int input;
  int site;  ///< The position of the layer that is quantised with it
  /// For an attention's queries and keys, the heads that share their last dimension.
  int64_t heads = 0;
  int activation = -1;
};

struct Sites {
  std::map<int, Site> byPosition;                  ///< Of the node in the graph
  std::map<int, std::vector<Handover>> handovers;  ///< Likewise
  std::vector<SharedWeight> weights;
  std::vector<Activation> activations;
  /// The nodes that read a weight, as messages spell them.
  std::vector<std::string> quantised, kept;
};

int64_t integerOf(const onnx::NodeProto& node, std::string_view name, int64_t fallback = 0);

Sites findSites(const ModelEditor& editor, WeightFormat format,
                const std::set<std::string>& spared);

}  // namespace smalti::internal::importers
