// Models compute sizes in int64, int32 and even float tensors. This moves that arithmetic into the
// index algebra, where it simplifies: int64(length) * 2 / 2 becomes int64(length).

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/library/common/graph_builder.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

/// Larger factors are hashes or sentinels, not sizes, and may rely on wrapping.
constexpr int64_t factorLimit = int64_t{1} << 31;
constexpr int64_t exactFloatLimit = int64_t{1} << 24;

bool isWidenedIndex(const Expr& expr) {
  return expr.op() == Op::Cast && expr.operand(0).type() == Index;
}

bool isModest(const Expr& index) {
  const Exprs terms = termsOf(index);
  return std::all_of(terms.begin(), terms.end(), [](const Expr& term) {
    const Expr& factor = term.op() == Op::Multiply ? term.operands().back() : term;
    const int64_t value = factor.integer().value_or(0);
    return value >= -factorLimit && value <= factorLimit;
  });
}

bool isOverSymbols(const Expr& expr) { return !has(expr, Op::Axis) && !has(expr, Op::Load); }

/// Rounds toward zero.
Expr truncatedQuotient(const Expr& dividend, const Expr& divisor) {
  return where(dividend < 0, -(-dividend / divisor), dividend / divisor);
}

/// The Index counterpart of an operation on integers, if there is one.
Expr onIndices(Op op, const Exprs& operands) {
  const Expr &left = operands.front(), &right = operands.back();
  const bool modest = std::all_of(operands.begin(), operands.end(), isModest);
  switch (op) {
    case Op::Less:
    case Op::LessEqual:
    case Op::Equal:
    case Op::Minimum:
    case Op::Maximum: return apply(op, operands);
    case Op::Add:
    case Op::Subtract:
    case Op::Multiply:
    case Op::Negate:
    case Op::Abs: return modest ? apply(op, operands) : Expr();
    case Op::Divide: return modest && isTrue(right > 0) ? truncatedQuotient(left, right) : Expr();
    case Op::Remainder:
      if (!modest || !isTrue(right > 0)) return {};
      return where(left < 0, -(-left % right), left % right);
    default: return {};
  }
}

/// A float that is a size over a constant.
struct Ratio {
  Expr numerator;
  int64_t denominator = 1;
};

std::optional<Ratio> ratioOf(const Expr& real) {
  if (isWidenedIndex(real)) return Ratio{real.operand(0)};
  if (real.op() == Op::Floor || real.op() == Op::Ceil) {
    const auto ratio = ratioOf(real.operand(0));
    if (!ratio) return std::nullopt;
    const int64_t raise = real.op() == Op::Ceil ? ratio->denominator - 1 : 0;
    return Ratio{(ratio->numerator + raise) / ratio->denominator};
  }
  if (real.op() != Op::Multiply && real.op() != Op::Divide) return std::nullopt;
  const bool swapped = real.op() == Op::Multiply && real.operand(0).real();
  const double factor = real.operand(swapped ? 0 : 1).real().value_or(0);
  const auto ratio = ratioOf(real.operand(swapped ? 1 : 0));
  if (!ratio || ratio->denominator != 1 || !isModest(ratio->numerator)) return std::nullopt;
  // Only factors that round no product or quotient across an integer.
  const int64_t scale = real.op() == Op::Divide ? 1 : 256;
  const double scaled = factor * scale;
  if (!(scaled >= 1 && scaled <= exactFloatLimit) || scaled != std::floor(scaled))
    return std::nullopt;
  const auto whole = static_cast<int64_t>(scaled);
  if (real.op() == Op::Divide) return Ratio{ratio->numerator, whole};
  const int64_t common = std::min(whole & -whole, scale);
  return Ratio{ratio->numerator * (whole / common), scale / common};
}

}  // namespace

std::optional<Expr> GraphBuilder::asIndex(const Expr& integer) {
  if (integer.type() == Index) return integer;
  if (!isSigned(integer.type())) return std::nullopt;
  if (integer.integer()) return Expr(*integer.integer());
  if (integer.op() != Op::Cast) return std::nullopt;
  const Expr& source = integer.operand(0);
  if (source.type() == Bool && isOverSymbols(source)) return where(source, 1, 0);
  if (source.type() != Index || bytesOf(integer.type()) < 4) return std::nullopt;
  if (integer.type() == Int64) return source;
  using Limits = std::numeric_limits<int32_t>;
  const Expr fits = (source >= Limits::min()) & (source <= Limits::max());
  if (!isTrue(fits) && !isOverSymbols(source)) return std::nullopt;
  require(fits, "{} does not fit in int32", toString(source));
  return source;
}

Expr GraphBuilder::liftIntegers(const Expr& body) {
  const auto liftCast = [&](const Expr& node) {
    const Expr& source = node.operand(0);
    if (source.type() == Index) return node.type() == Bool ? !equal(source, 0) : node;
    if (source.type() == Int32 && isWidenedIndex(source)) {
      const auto index = asIndex(source);
      return index ? cast(*index, node.type()) : node;
    }
    if (!isFloat(source.type()) || !isSigned(node.type()) || !isOverSymbols(source)) return node;
    const auto ratio = ratioOf(source);
    if (!ratio) return node;
    forEachNode(source, [&](const Expr& part) {
      if (const auto exact = ratioOf(part)) {
        require(apply(Op::Abs, {exact->numerator}) < exactFloatLimit,
                "{} is too large to be computed in floats", toString(exact->numerator));
      }
    });
    return cast(truncatedQuotient(ratio->numerator, ratio->denominator), node.type());
  };
  return rewrite(body, [&](const Expr& node) {
    if (node.op() == Op::Cast) return liftCast(node);
    if (node.op() < Op::Add || node.op() > Op::Abs) return node;
    const bool selects = node.op() == Op::Select;
    const ElementType type = node.operands().back().type();
    if (type != Int32 && type != Int64) return node;
    if (selects && has(node.operand(0), Op::Load)) return node;
    Exprs indices;
    for (const Expr& operand : std::span(node.operands()).subspan(selects ? 1 : 0)) {
      const auto index = asIndex(operand);
      if (!index) return node;
      indices.push_back(*index);
    }
    const Expr lifted =
        selects ? where(node.operand(0), indices[0], indices[1]) : onIndices(node.op(), indices);
    return lifted.defined() ? cast(lifted, node.type()) : node;
  });
}

}  // namespace smalti::internal::inline ops
