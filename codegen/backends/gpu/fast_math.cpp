#include "codegen/backends/gpu/fast_math.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "codegen/llvm/expand_math.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"
#include "ops/expr/float8.h"

namespace smalti::internal::codegen {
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

/// x / (1 + exp(-x)) by one hardware function instead of two, if `node` is that, or adds to it.
Expr siluByTanh(const Expr& node) {
  if (node.op() != Op::Multiply && node.op() != Op::MultiplyAdd) return node;
  for (int side = 0; side < 2; ++side) {
    const Expr& x = node.operand(side);
    if (x.type() != ElementType::Float32 || node.operand(1 - side).op() != Op::Divide ||
        node.operand(1 - side) != 1.0 / (apply(Op::Exp, {-x}) + 1.0))
      continue;
    const Expr half = x * 0.5;
    return multiplyAdd(half, tanhOf(half),
                       node.op() == Op::Multiply ? half : half + node.operand(2));
  }
  return node;
}

Expr byReciprocal(const Expr& node) {
  if (node.op() != Op::Divide || node.type() != ElementType::Float32) return node;
  return node.operand(0) * (1.0 / node.operand(1));
}

/// The hardware's exponential flushes subnormal results, so it gives only their roots.
Expr exponential(const Expr& x) {
  const Expr root = apply(Op::Exp2, {scaled(x, std::numbers::log2e / 2)});
  return root * root;
}

/// Its reciprocal does so too, and flushes subnormal operands, so an extreme divisor is scaled
/// first.
Expr scaleOfDivisor(const Expr& divisor) {
  const Expr size = apply(Op::Abs, {divisor});
  return where(size > 0x1p126, 0.25, where(size < 0x1p-126, 0x1p24, realConstant(size.type(), 1)));
}

Expr quotient(const Expr& dividend, const Expr& divisor) {
  if (divisor.op() == Op::Sqrt) return dividend * (1.0 / divisor);
  const Expr scale = scaleOfDivisor(divisor);
  return dividend * scale * (1.0 / (divisor * scale));
}

/// A sigmoid, which needs neither precaution, if `node` is one.
Expr sigmoidByHardware(const Expr& node) {
  const Expr power = ir::exponentialOfLogistic(node);
  if (!power.defined() || node.type() != ElementType::Float32) return node;
  return 1.0 / (apply(Op::Exp2, {scaled(power.operand(0), std::numbers::log2e)}) + 1.0);
}

bool isHardwareSigmoid(const Expr& quotient) {
  const Expr& divisor = quotient.operand(1);
  return divisor.op() == Op::Add && divisor.operand(0).op() == Op::Exp2 &&
         divisor.operand(1).real() == 1;
}

/// Whether the program has a fenced operation that a lower accuracy would approximate.
bool hasExactFunctions(const Program& program) {
  return std::ranges::any_of(nodesOf(expressionsOf(program), Op::Exact), [](const Expr& node) {
    return node.operand(0).op() == Op::Divide || ir::isMathFunction(node.operand(0).op());
  });
}

/// One step of Newton's method. A zero or an infinity is left as it is.
Expr corrected(const Expr& estimate, const Expr& residue, const Expr& slope) {
  const Expr step = residue / slope;
  return where(apply(Op::Abs, {step}) < apply(Op::Abs, {estimate}), estimate + step, estimate);
}

/// A division by the hardware's reciprocal, corrected to about half a unit in the last place.
Expr refinedDivision(const Expr& node) {
  if (node.op() != Op::Divide || node.type() != ElementType::Float32) return node;
  const Expr &dividend = node.operand(0), &divisor = node.operand(1);
  const Expr scale = scaleOfDivisor(divisor), reciprocal = 1.0 / (divisor * scale);
  const Expr estimate = dividend * scale * reciprocal;
  const Expr better =
      multiplyAdd(multiplyAdd(-estimate, divisor, dividend) * scale, reciprocal, estimate);
  // A zero keeps its sign.
  return where((apply(Op::Abs, {better}) < INFINITY) & !equal(estimate, 0), better, estimate);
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
  if (hasExactFunctions(program)) return Accuracy::Full;
  // An exact division calls a routine, and any call makes the assembler serialise the MMAs.
  if (program.config.tensorFloatGroups)
    return program.config.split == Split::None ? Accuracy::Narrow : Accuracy::Refined;
  if (!program.narrowResults) return Accuracy::Full;
  return program.pipelines.empty() || !target.approximateTanh ? Accuracy::Narrow
                                                              : Accuracy::NarrowOperands;
}

Expr refinedQuotient(const Expr& dividend, const Expr& divisor, const Expr& estimate) {
  return corrected(estimate, multiplyAdd(-estimate, divisor, dividend), divisor);
}

Expr refinedRoot(const Expr& square, const Expr& estimate) {
  return corrected(estimate, multiplyAdd(-estimate, estimate, square), estimate * 2.0);
}

Expr lowerFunctions(const Expr& root, Accuracy accuracy, const Target& target) {
  Expr fused = accuracy == Accuracy::NarrowOperands ? rewrite(root, siluByTanh) : root;
  const bool narrow = accuracy == Accuracy::Narrow || accuracy == Accuracy::NarrowOperands;
  if (narrow) fused = rewrite(fused, sigmoidByHardware);
  const Expr cheaper = rewrite(fused, [&](const Expr& node) {
    if (node.op() == Op::Cast) return widenByte(node);
    if (!narrow || node.type() != ElementType::Float32) return node;
    switch (node.op()) {
      case Op::Exp: return exponential(node.operand(0));
      case Op::Divide:
        return isHardwareSigmoid(node) ? byReciprocal(node)
                                       : quotient(node.operand(0), node.operand(1));
      case Op::Multiply: return multiplyOutTanh(node);
      case Op::Erf: return accuracy == Accuracy::NarrowOperands ? erfByTanh(node.operand(0)) : node;
      default: return node;
    }
  });
  Expr expanded = ir::expandMath(cheaper, [&](const Expr& node) {
    const bool inLibrary = target.architecture == Architecture::Spirv &&
                           node.type() == ElementType::Float32 && ir::expandsThroughFloat64(node);
    return inLibrary || hardwareFunctionOf(node, accuracy).has_value();
  });
  if (narrow) return rewrite(expanded, byReciprocal);
  if (accuracy == Accuracy::Refined) return rewrite(expanded, refinedDivision);
  if (target.architecture != Architecture::Spirv) return expanded;
  // OpenCL lets a device be off by a few units in these, and Intel's Gen12LP is.
  return rewrite(expanded, [](const Expr& node) {
    if (node.type() != ElementType::Float32) return node;
    if (node.op() == Op::Sqrt) return refinedRoot(node.operand(0), node);
    return node.op() == Op::Divide ? refinedQuotient(node.operand(0), node.operand(1), node) : node;
  });
}

std::optional<HardwareFunction> hardwareFunctionOf(const Expr& node, Accuracy accuracy) {
  if (node.type() != ElementType::Float32) return std::nullopt;
  if (node.op() == Op::Exp2) return {{Approximation::Exp2, node.operand(0)}};
  if (node.op() == Op::Tanh && accuracy == Accuracy::NarrowOperands)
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

}  // namespace smalti::internal::codegen
