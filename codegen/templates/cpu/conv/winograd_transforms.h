#pragma once

// Winograd's convolution. Along one dimension, four outputs of a three-tap filter follow from six
// inputs with six multiplications instead of twelve:
//
//   outputs = A (G filter * B inputs)
//
// In integers G is scaled until it is whole, and the sums may wrap. The outputs are then right
// modulo 2^32 but `scale` times too large, and so exact after the loss of two bits.

#include <array>
#include <functional>

#include "codegen/tile/builder.h"

namespace smalti::internal::codegen::cpu {

struct WinogradTransforms {
  using Transform = Exprs (*)(const Exprs&);

  Transform ofInputs;                         ///< B
  std::vector<std::array<double, 3>> filter;  ///< G: for each position, the factors of the taps
  Transform ofProducts;                       ///< A
  int scale = 1;
};

/// For 2 or 4 outputs in Float32, and 2 or 3 in Int32. There, differences of bytes still fit in 16
/// bits after either of the first two transforms in both dimensions.
WinogradTransforms winogradTransforms(ElementType type, int outputs);

/// An output of a square, less the scale of both its dimensions. An integer must be below 2^29.
Expr unscaled(const WinogradTransforms& transforms, const Expr& output);

/// Applies `transform` down the columns of a square and then along its rows.
void transformSquare(Builder& b, int side, WinogradTransforms::Transform transform,
                     const std::function<Expr(int y, int x)>& read,
                     const std::function<void(int y, int x, const Expr& value)>& write);

}  // namespace smalti::internal::codegen::cpu
