#include "codegen/templates/gpu/matmul/split_products.h"

#include <cmath>

#include "codegen/target/mma_instruction.h"

namespace smalti::internal::codegen {
namespace {

using enum ElementType;

/// It makes the least subnormal a normal number.
constexpr double scale = 0x1p23;

/// Their sum is exactly `value` times the scale, if that is finite.
Pieces piecesOf(const Expr& value) {
  // Rounding to nearest leaves the low piece a random sign, so the MMA's cutting of it has no bias.
  constexpr int32_t dropped = (1 << 13) - 1;
  const Expr scaled = value * scale;
  const Expr high = bitcast(
      (bitcast(scaled, UInt32) + (dropped + 1) / 2) & integerConstant(UInt32, UINT32_MAX - dropped),
      Float32);
  return {high, scaled - high};
}

}  // namespace

Pieces piecesOfWeight(const Expr& weight) {
  const Pieces pieces = piecesOf(weight);
  const Expr fits = apply(Op::Abs, {pieces.low}) < INFINITY;
  return {where(fits, pieces.high, NAN), where(fits, pieces.low, weight)};
}

Expr weightOf(const Pieces& pieces) {
  return where(equal(pieces.high, pieces.high), (pieces.high + pieces.low) * (1 / scale),
               pieces.low);
}

void dotPieces(Builder& b, const Expr& sums, const Expr& left, const Pieces& right, const Expr& k) {
  const Pieces pieces = piecesOf(b.keep(left));
  const Expr high = b.keep(pieces.high), low = b.keep(pieces.low);
  b.dot(sums, low, right.high, k, boolean(false));
  b.dot(sums, high, right.low, k, boolean(true));
  b.dot(sums, high, right.high, k, boolean(true));
}

Expr plusScaled(const Expr& total, const Expr& sums) {
  return multiplyAdd(sums, 1 / (scale * scale), total);
}

std::optional<Problem> forSplitProducts(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  if (stage.operandType != Float32 || stage.numerics.exact || usesMma(target, Float32) ||
      !target.warpgroupMma || !target.tma) {
    return std::nullopt;
  }
  Problem split = problem;
  split.target.tensorFloat32 = true;
  return split;
}

}  // namespace smalti::internal::codegen
