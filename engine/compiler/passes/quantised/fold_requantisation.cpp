// Between two quantised matmuls a model scales, adds a bias, clips at zero, divides, rounds and
// adds a zero point. All but the rounding is one multiply-add:
//
//   byte(round(max(sums * scale[j] + bias[j], 0) / step))
//   byte(round(sums * (scale[j] / step) + bias[j] / step))
//
// A result within a few ulps of a tie may then round the other way, as it may after any other
// reordering of the matmul's sum. A quotient that could be exact is fenced, and so is left alone.

#include <algorithm>
#include <cmath>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/expr/float8.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

class Folder {
 public:
  explicit Folder(const Graph& graph) : graph_(graph) {}

  Expr operator()(const Expr& node) const {
    if (const Expr real = realOfCode(node); real.defined()) return encodeFloat8(undivided(real, 0));
    if (node.op() != Op::Cast || (node.type() != Int8 && node.type() != UInt8)) return node;
    const Expr& whole = node.operand(0);
    const bool shifted = whole.op() == Op::Add && whole.operand(1).real();
    const Expr& rounded = shifted ? whole.operand(0) : whole;
    if (rounded.op() != Op::RoundEven || !isFoldable(rounded.operand(0))) return node;

    const double zero = shifted ? *whole.operand(1).real() : 0;
    // An odd one would turn ties the other way.
    const double inside = std::fmod(zero, 2) == 0 ? zero : 0;
    Expr real = undivided(rounded.operand(0), inside);
    const double lowest = (node.type() == Int8 ? INT8_MIN : 0) - (zero - inside);
    if (real.op() == Op::Maximum && real.operand(1).real().value_or(INFINITY) <= lowest)
      real = Expr(real.operand(0));
    return cast(apply(Op::RoundEven, {real}) + (zero - inside), node.type());
  }

 private:
  bool isFoldable(const Expr& quotient) const {
    return quotient.op() == Op::Divide && quotient.type() == Float32 &&
           isModest(quotient.operand(1));
  }

  static bool isModest(const Expr& step) { return step.real() > 0x1p-60 && step.real() < 0x1p60; }

  Expr undivided(const Expr& quotient, double shift) const {
    // The quantiser scales to float8 with a Mul by a power of two, which rounds nothing.
    int exponent = 0;
    if (quotient.op() == Op::Multiply && quotient.type() == Float32 &&
        isModest(quotient.operand(1)) && std::frexp(*quotient.operand(1).real(), &exponent) == 0.5)
      return affine(quotient.operand(0), *quotient.operand(1).real(), shift);
    if (!isFoldable(quotient)) return quotient + shift;
    return affine(quotient.operand(0), 1 / *quotient.operand(1).real(), shift);
  }

  bool isConstant(const Expr& expr) const { return overConstants(graph_, expr) && isStatic(expr); }

  /// A mask's -3.4e38 cannot: it would become infinite, and zero times that is NaN.
  bool takesFactor(const Expr& expr, double factor) const {
    return isConstant(expr) && largestMagnitudeOf(graph_, expr) * factor < largestOf(Float32);
  }

  /// On its magnitude; infinite if it holds a float that the run computes.
  double boundOf(const Expr& expr) const {
    const auto bound = [&](int operand) { return boundOf(expr.operand(operand)); };
    if (!isFloat(expr.type()) || codeOfReal(expr).defined()) return 0x1p64;
    switch (expr.op()) {
      case Op::Cast:
      case Op::Exact: return bound(0);
      case Op::Multiply: return bound(0) * bound(1);
      case Op::Add:
      case Op::Subtract:
      case Op::Minimum:
      case Op::Maximum: return bound(0) + bound(1);
      default: break;
    }
    if (!isConstant(expr) || std::isinf(expr.real().value_or(0))) return INFINITY;
    if (expr.op() == Op::Load) {
      const auto* constant = std::get_if<Constant>(&graph_[expr.id()].definition);
      for (int64_t next = 0; constant && next < constant->tensor.elements(); ++next) {
        if (std::isinf(constant->tensor.realAt(next))) return INFINITY;
      }
    }
    return largestMagnitudeOf(graph_, expr);
  }

  /// Two huge terms may cancel, but not after both overflow. One alone saturates either way.
  bool distributes(const Expr& sum, double factor) const {
    return std::ranges::any_of(sum.operands(), [&](const Expr& term) {
      return boundOf(term) * factor < largestOf(Float32) / 2;
    });
  }

  /// value * factor + shift, for a positive factor, with both taken into its constants.
  Expr affine(const Expr& value, double factor, double shift) const {
    // A dequantisation with several readers is fenced only against becoming a multiply-add.
    if (value.op() == Op::Exact && value.operand(0).op() == Op::Multiply &&
        std::isfinite(boundOf(value)))
      return affine(value.operand(0), factor, shift);
    const bool binary = value.operands().size() == 2 && !isConstant(value);
    if (binary &&
        (value.op() == Op::Add || value.op() == Op::Maximum || value.op() == Op::Minimum)) {
      const int last = isConstant(value.operand(0)) ? 0 : 1;
      const bool adds = value.op() == Op::Add;
      if (adds ? distributes(value, factor) : isConstant(value.operand(last))) {
        return apply(value.op(), {affine(value.operand(1 - last), factor, adds ? 0 : shift),
                                  affine(value.operand(last), factor, shift)});
      }
    }
    for (int side = 0; binary && value.op() == Op::Multiply && side < 2; ++side) {
      if (takesFactor(value.operand(side), factor))
        return value.operand(1 - side) * (value.operand(side) * factor) + shift;
    }
    // Dequantised bytes times a gate.
    for (int side = 0; binary && value.op() == Op::Multiply && side < 2; ++side) {
      const Expr& term = value.operand(side);
      if (!isConstant(term) && boundOf(term) * factor < largestOf(Float32))
        return affine(term, factor, 0) * value.operand(1 - side) + shift;
    }
    return value * factor + shift;
  }

  const Graph& graph_;
};

}  // namespace

void foldRequantisation(Graph& graph) {
  const Folder folder(graph);
  for (Value& value : graph.values) {
    if (auto* map = std::get_if<Map>(&value.definition))
      map->body = rewrite(map->body, std::cref(folder));
  }
}

}  // namespace smalti::internal::engine
