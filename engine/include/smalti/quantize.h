#pragma once

// Making a model smaller and faster by rounding its weights, and measuring what that costs.

#include "smalti/model.h"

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

struct OutputError {
  std::string name;
  double relativeError = 0;  ///< L2, over all the samples
  double cosine = 1;         ///< The lowest of any sample
};

/// Runs two models with the same ports on Options::samples, and compares their outputs of numbers.
/// The original runs in its own types, whatever Options::precision is.
SMALTI_API std::vector<OutputError> compareModels(const std::filesystem::path& original,
                                                  const std::filesystem::path& changed,
                                                  const Options& options);

}  // namespace smalti
