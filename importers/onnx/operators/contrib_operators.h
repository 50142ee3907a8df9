#pragma once

// ONNX Runtime's own operators, of the domain com.microsoft. ONNX has no schemas for them, so each
// row brings a signature from which one is made.

#include "importers/onnx/operators/operator_table.h"

namespace smalti::internal::importers {

struct ContribRow {
  Row row;
  /// "name:T" for each input, with "?" after an optional one. Inputs with one letter have one type:
  /// F and G floats, A, B and Y bytes, I int32, J int32 or int64, Q and Z anything. An input with
  /// the letter X is valid, and not supported.
  std::string_view inputs;
  /// The integer attributes that are supported only if they are zero or less.
  std::vector<std::string_view> refusedFlags;
};

std::span<const ContribRow> contribRows();
std::span<const ContribRow> contribAttentionRows();

/// The Int32 matmul of two quantised matrices, scaled, plus an optional bias.
Array dequantisedProduct(const Array& sums, const Array& leftScale, const Array& rightScale,
                         const Array& bias);

}  // namespace smalti::internal::importers
