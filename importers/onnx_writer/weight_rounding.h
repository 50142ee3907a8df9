#pragma once

// The arithmetic of quantising weights.

#include <cstdint>
#include <span>
#include <vector>

#include "ops/types/element_type.h"

namespace smalti::internal::importers {

enum class WeightFormat : uint8_t {
  Int8,    ///< -127 to 127, with a scale for each row
  Float8,  ///< e4m3, with a scale for each row
  Int4,    ///< 0 to 15, with a scale and a zero point for each block of a row
};

constexpr int64_t int4Block = 32;
constexpr float largestFloat8 = 448;
constexpr float leastNormalHalf = 0x1p-14F;

/// Row-major.
template <class Element>
struct Matrix {
  Matrix() = default;
  Matrix(int64_t rows, int64_t columns) : rows(rows), columns(columns), elements(rows * columns) {}

  std::span<Element> operator[](int64_t row) { return {&elements[row * columns], size_t(columns)}; }
  std::span<const Element> operator[](int64_t row) const {
    return {&elements[row * columns], size_t(columns)};
  }

  /// Each `run` neighbours in a row move as one, as the taps of a filter do.
  Matrix transposed(int64_t run = 1) const {
    Matrix result(columns / run, rows * run);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) result[j / run][i * run + j % run] = (*this)[i][j];
    }
    return result;
  }

  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<Element> elements;
};

struct RoundedWeights {
  Matrix<uint8_t> codes;
  /// With a column for each block.
  Matrix<float> scales;
  Matrix<uint8_t> zeroPoints;
};

/// A positive number of `type` near `scale`.
float representable(float scale, ops::ElementType type);

/// `weights` has a row for each output. `importance`, which may be empty, has the mean square of
/// what multiplies each column: Int4 chooses the scales that change the outputs least.
RoundedWeights roundWeights(const Matrix<float>& weights, WeightFormat format,
                            ops::ElementType scaleType, std::span<const float> importance = {});

}  // namespace smalti::internal::importers
