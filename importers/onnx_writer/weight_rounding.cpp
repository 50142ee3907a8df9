#include "importers/onnx_writer/weight_rounding.h"

#include <algorithm>
#include <cmath>

#include "ops/types/float16.h"

namespace smalti::internal::importers {
namespace {

/// To the nearest even, for magnitudes below 2^22.
float nearestWhole(float value) { return value + 0x1.8p23F - 0x1.8p23F; }

uint8_t int8Code(float value) {
  return static_cast<uint8_t>(static_cast<int>(nearestWhole(std::clamp(value, -127.0F, 127.0F))));
}

uint8_t float8Code(float value) {
  const float magnitude = std::min(std::abs(value), largestFloat8);
  const int exponent = std::ilogb(std::max(magnitude, 0x1p-6F));
  // Eighths, with the leading one; a carry out of them moves on to the next exponent.
  const int eighths = static_cast<int>(nearestWhole(std::ldexp(magnitude, 3 - exponent)));
  return (value < 0 ? 0x80 : 0) | ((exponent + 6) * 8 + eighths);
}

struct Grid {
  float scale, zeroPoint;

  float code(float value) const {
    return nearestWhole(std::clamp(value / scale + zeroPoint, 0.0F, 15.0F));
  }
};

/// Tries several ranges, since clipping a block's extremes buys finer steps for the rest.
Grid bestGrid(std::span<const float> block, std::span<const float> importance,
              ops::ElementType scaleType) {
  const float low = std::min(std::ranges::min(block), 0.0F);
  const float high = std::max(std::ranges::max(block), 0.0F);
  Grid best{1, 0};
  double least = INFINITY;
  for (const float share : {1.0F, 0.97F, 0.94F, 0.91F, 0.88F, 0.85F, 0.82F, 0.79F}) {
    const float scale = representable((high - low) * share / 15, scaleType);
    const Grid grid{scale, nearestWhole(std::min(-low * share / scale, 15.0F))};
    double loss = 0;
    for (size_t k = 0; k < block.size(); ++k) {
      const double error = (grid.code(block[k]) - grid.zeroPoint) * scale - block[k];
      loss += error * error * (importance.empty() ? 1 : importance[k]);
    }
    if (loss >= least) continue;
    least = loss;
    best = grid;
  }
  return best;
}

RoundedWeights roundBlocks(const Matrix<float>& weights, ops::ElementType scaleType,
                           std::span<const float> importance) {
  const int64_t rows = weights.rows, blocks = (weights.columns + int4Block - 1) / int4Block;
  RoundedWeights rounded{{rows, weights.columns}, {rows, blocks}, {rows, blocks}};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = block * int4Block, size = std::min(int4Block, weights.columns - first);
      const Grid grid = bestGrid(weights[row].subspan(first, size),
                                 importance.subspan(importance.empty() ? 0 : first), scaleType);
      rounded.scales[row][block] = grid.scale;
      rounded.zeroPoints[row][block] = static_cast<uint8_t>(grid.zeroPoint);
      for (int64_t k = first; k < first + size; ++k)
        rounded.codes[row][k] = static_cast<uint8_t>(grid.code(weights[row][k]));
    }
  }
  return rounded;
}

}  // namespace

float representable(float scale, ops::ElementType type) {
  if (type == ops::ElementType::Float32) return std::clamp(scale, 0x1p-60F, 0x1p127F);
  // Subnormals lie so far apart that the one below would clip much of the range.
  if (scale < leastNormalHalf) return std::max(std::ceil(scale * 0x1p24F), 1.0F) * 0x1p-24F;
  return static_cast<float>(ops::Float16::from(std::min(scale, 0x1p15F)));
}

RoundedWeights roundWeights(const Matrix<float>& weights, WeightFormat format,
                            ops::ElementType scaleType, std::span<const float> importance) {
  if (format == WeightFormat::Int4) return roundBlocks(weights, scaleType, importance);
  const bool isInteger = format == WeightFormat::Int8;
  const int64_t rows = weights.rows;
  RoundedWeights rounded{{rows, weights.columns}, {rows, 1}, {rows, 1}};
  for (int64_t row = 0; row < rows; ++row) {
    const auto [low, high] = std::ranges::minmax(weights[row]);
    const float scale =
        representable(std::max(-low, high) / (isInteger ? 127 : largestFloat8), scaleType);
    rounded.scales[row][0] = scale;
    std::ranges::transform(weights[row], rounded.codes[row].begin(), [=](float weight) {
      return isInteger ? int8Code(weight / scale) : float8Code(weight / scale);
    });
  }
  return rounded;
}

}  // namespace smalti::internal::importers
