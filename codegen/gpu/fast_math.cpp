#include "codegen/gpu/fast_math.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "codegen/llvm/expand_math.h"
#include "ops/expr_walk.h"
#include "ops/float8.h"

namespace smalti::codegen {
namespace {

Expr tanhOf(const Expr& x) { return apply(Op::Tanh, {x}); }

/// x and c, such that `value` is x * c.
std::pair<Expr, double> splitScale(const Expr& value) {
  if (value.op() == Op::Negate) return {value.operand(0), -1};
  if (value.op() == Op::Multiply && value.operand(1).real()) {
    return {value.operand(0), *value.operand(1).real()};
  }
  return {value, 1};
}

Expr scaled(const Expr& value, double factor) {
  const auto [x, scale] = splitScale(value);
  return x * (scale * factor);
}

/// A minimax fit of atanh(erf(u)) on [0, 4], beyond which both saturate; it errs by under 4e-5.
Expr erfByTanh(const Expr& u) {
  const auto [x, scale] = splitScale(u);
  const Expr square = minimum(x * x, 16 / (scale * scale));
  const Expr high =
      multiplyAdd(square, -0.00178647 * std::pow(scale, 5), 0.10408119 * std::pow(scale, 3));
  return tanhOf(x * multiplyAdd(square, high, 1.12814338 * scale));
}

/// a * (tanh(u) + 1), which ends a GELU, as one multiply-add.
Expr multiplyOutTanh(const Expr& node) {
  for (int side = 0; side < 2; ++side) {
    const Expr &sum = node.operand(side), &factor = node.operand(1 - side);
    if (sum.op() == Op::Add && sum.operand(0).op() == Op::Tanh && sum.operand(1).real() == 1) {
      return multiplyAdd(factor, sum.operand(0), factor);
    }
  }
  return node;
}

/// x / (1 + exp(-x)) by one hardware function instead of two, if `node` is that.
Expr siluByTanh(const Expr& node) {
  for (int side = 0; node.op() == Op::Multiply && side < 2; ++side) {
    const Expr& x = node.operand(side);
    if (x.type() != ElementType::Float32 || node.operand(1 - side).op() != Op::Divide ||
        node.operand(1 - side) != 1.0 / (apply(Op::Exp, {-x}) + 1.0))
      continue;
    const Expr half = x * 0.5;
    return multiplyAdd(half, tanhOf(half), half);
  }
  return node;
}

Expr byReciprocal(const Expr& node) {
  if (node.op() != Op::Divide || node.type() != ElementType::Float32) return node;
  return node.operand(0) * (1.0 / node.operand(1));
}

/// Where a quotient is rounded up or down, a whole one must be exact: 41 * (1 / 41) is less than 1.
Expr keepingWholeQuotients(const Expr& node) {
  const bool steps = node.op() == Op::Floor || node.op() == Op::Ceil ||
                     (node.op() == Op::Cast && isInteger(node.type()));
  if (!steps) return node;
  const Expr& quotient = node.operand(0);
  if (quotient.op() != Op::Divide || quotient.type() != ElementType::Float32) return node;
  const Expr whole = apply(Op::RoundEven, {quotient});
  const Expr isWhole = equal(whole * quotient.operand(1), quotient.operand(0));
  return withOperands(node, {where(isWhole, whole, quotient)});
}

/// A byte, perhaps less a zero point, as a float. The instruction for that is a slow one, so the
/// byte is put into the mantissa of a constant.
Expr widenByte(const Expr& node) {
  if (node.op() != Op::Cast || node.type() != ElementType::Float32) return node;
  const Expr& steps = node.operand(0);
  const auto zero = steps.op() == Op::Subtract ? steps.operand(1).integer() : 0;
  const Expr& wide = steps.op() == Op::Subtract ? steps.operand(0) : steps;
  if (!zero || std::abs(*zero) > 255 || wide.op() != Op::Cast ||
      wide.type() != ElementType::Int32 || wide.operand(0).type() != ElementType::UInt8) {
    return node;
  }
  constexpr float anchor = 0x1p23F;
  return bitcast(wide | std::bit_cast<int32_t>(anchor), ElementType::Float32) -
         (double{anchor} + *zero);
}

}  // namespace

Accuracy accuracyOf(const Program& program, const Target& target) {
  // An exact division calls a routine, and any call makes the assembler serialise wgmma.
  if (program.crew.tensorFloatGroups) return Accuracy::Narrow;
  if (!program.narrowResults) return Accuracy::Full;
  return program.streams.empty() || !target.approximateTanh ? Accuracy::Narrow : Accuracy::Product;
}

Expr lowerFunctions(const Expr& root, Accuracy accuracy, const Target& target) {
  const Expr guarded = accuracy == Accuracy::Full ? root : rewrite(root, keepingWholeQuotients);
  const Expr fused = accuracy == Accuracy::Product ? rewrite(guarded, siluByTanh) : guarded;
  const Expr cheaper = rewrite(fused, [&](const Expr& node) {
    if (node.op() == Op::Cast) return widenByte(node);
    if (accuracy == Accuracy::Full || node.type() != ElementType::Float32) return node;
    switch (node.op()) {
      case Op::Exp: return apply(Op::Exp2, {scaled(node.operand(0), std::numbers::log2e)});
      case Op::Divide: return byReciprocal(node);
      case Op::Multiply: return multiplyOutTanh(node);
      case Op::Erf: return accuracy == Accuracy::Product ? erfByTanh(node.operand(0)) : node;
      default: return node;
    }
  });
  const Expr expanded = ir::expandMath(cheaper, [&](const Expr& node) {
    const bool inLibrary = target.architecture == Architecture::Spirv &&
                           node.type() == ElementType::Float32 && ir::expandsThroughFloat64(node);
    return inLibrary || hardwareFunctionOf(node, accuracy).has_value();
  });
  return accuracy == Accuracy::Full ? expanded : rewrite(expanded, byReciprocal);
}

std::optional<HardwareFunction> hardwareFunctionOf(const Expr& node, Accuracy accuracy) {
  if (node.type() != ElementType::Float32) return std::nullopt;
  if (node.op() == Op::Exp2) return {{Approximation::Exp2, node.operand(0)}};
  if (node.op() == Op::Tanh && accuracy == Accuracy::Product)
    return {{Approximation::Tanh, node.operand(0)}};
  if (node.op() == Op::Divide && accuracy != Accuracy::Full && node.operand(0).real() == 1) {
    const Expr& divisor = node.operand(1);
    if (divisor.op() == Op::Sqrt) return {{Approximation::ReciprocalRoot, divisor.operand(0)}};
    return {{Approximation::Reciprocal, divisor}};
  }
  return std::nullopt;
}

std::optional<ByteRounding> byteRoundingOf(const Expr& node) {
  if (const Expr real = realOfCode(node); real.defined()) return {{ByteKind::Float8, real}};
  if (node.op() != Op::Cast || !isInteger(node.type()) || bytesOf(node.type()) != 1 ||
      node.operand(0).type() != ElementType::Float32) {
    return std::nullopt;
  }
  const ByteKind kind = isSigned(node.type()) ? ByteKind::Signed : ByteKind::Unsigned;
  const Expr& whole = node.operand(0);
  if (whole.op() == Op::RoundEven) return {{kind, whole.operand(0)}};
  const double zero = whole.op() == Op::Add ? whole.operand(1).real().value_or(0.5) : 0.5;
  if (zero != std::floor(zero) || std::abs(zero) > 255 || whole.operand(0).op() != Op::RoundEven)
    return std::nullopt;
  // Adding this rounds whatever does not saturate, sooner than the instruction for it.
  constexpr double anchor = 0x1.8p23;
  return {{kind, (whole.operand(0).operand(0) + anchor) - (anchor - zero)}};
}

}  // namespace smalti::codegen
