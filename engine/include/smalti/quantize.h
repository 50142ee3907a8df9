#pragma once

// Making a model smaller and faster by rounding its weights. smalti/compare.h measures what
// that costs.

#include "smalti/compare.h"

namespace smalti {

enum class QuantizedType {
  Int8,    ///< Weights and the activations that they multiply
  Float8,  ///< The same, in e4m3
  Int4,    ///< The weights of matmuls alone, in blocks
};

struct QuantizeReport {
  /// The matmuls by a weight, and the lookups in large tables.
  std::vector<std::string> quantizedNodes;
  std::vector<std::string> keptNodes;
};

/// Writes `output`, a standard ONNX model with QuantizeLinear and DequantizeLinear nodes; one of
/// over 2 GB has its weights beside it, with ".data" added to the name. It is calibrated on
/// Options::samples, which Int4 can do without, in the model's own types whatever
/// Options::precision is. It spares Options::wideNodes, and refuses Options::state. The files
/// appear whole or not at all.
SMALTI_API QuantizeReport quantizeModel(const std::filesystem::path& model,
                                        const std::filesystem::path& output, QuantizedType type,
                                        const Options& options);

}  // namespace smalti
