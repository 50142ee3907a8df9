#include "ops/expr/expr.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/expr/expr_node.h"
#include "ops/expr/polynomial.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

/// Axes of extent one, and symbols of one value, become constants.
Expr canonical(const Expr& expr) {
  const bool fixed =
      expr.type() == Index && expr.op() != Op::Constant && expr.bounds().low == expr.bounds().high;
  return fixed ? Expr(expr.bounds().low) : expr;
}

Exprs canonicalIndices(Exprs indices) {
  for (Expr& index : indices) {
    SMALTI_CHECK(index.type() == Index);
    index = canonical(index);
  }
  return indices;
}

/// For an expression that lives for ever, so that threads need not share its count.
Expr uncounted(const Expr& lasting) {
  return Expr(std::shared_ptr<const ExprNode>(std::shared_ptr<void>(), &lasting.node()));
}

bool isLiteral(const Expr& expr) {
  return expr.op() == Op::Constant && (expr.type() == Index || expr.type() == Float64);
}

/// Gives literals the type of the other operands, and checks that the rest agree.
ElementType unify(std::span<Expr> operands) {
  ElementType type = Index;
  for (const Expr& operand : operands) {
    if (operand.type() == Float64) type = Float64;
  }
  for (const Expr& operand : operands) {
    if (!isLiteral(operand)) type = operand.type();
  }
  for (Expr& operand : operands) {
    if (operand.type() == type) continue;
    if (!isLiteral(operand) || (operand.real() && !isFloat(type))) {
      internalError("{} is {}, where {} is needed", toString(operand), nameOf(operand.type()),
                    nameOf(type));
    }
    operand = cast(operand, type);
  }
  return type;
}

bool isNumber(const Expr& expr, int value) {
  return expr.integer() == value || expr.real() == value;
}

Expr foldReals(Op op, ElementType type, double left, double right) {
  const auto result = [&](double value) { return realConstant(type, value); };
  const bool unordered = std::isnan(left) || std::isnan(right);
  switch (op) {
    case Op::Add: return result(left + right);
    case Op::Subtract: return result(left - right);
    case Op::Multiply: return result(left * right);
    case Op::Divide: return result(left / right);
    case Op::Minimum: return result(unordered ? NAN : std::min(left, right));
    case Op::Maximum: return result(unordered ? NAN : std::max(left, right));
    case Op::Less: return boolean(left < right);
    case Op::LessEqual: return boolean(left <= right);
    case Op::Equal: return boolean(left == right);
    case Op::Exact: return result(left);
    case Op::Negate: return result(-left);
    case Op::Abs: return result(std::abs(left));
    case Op::Floor: return result(std::floor(left));
    case Op::Ceil: return result(std::ceil(left));
    case Op::Sqrt: return result(std::sqrt(left));
    default: return {};
  }
}

Expr foldIntegers(Op op, ElementType type, int64_t left, int64_t right) {
  const auto result = [&](uint64_t bits) {
    return integerConstant(type, static_cast<int64_t>(bits));
  };
  const auto leftBits = static_cast<uint64_t>(left);
  const auto rightBits = static_cast<uint64_t>(right);
  const bool less = isSigned(type) ? left < right : leftBits < rightBits;
  switch (op) {
    case Op::Add: return result(leftBits + rightBits);
    case Op::Subtract: return result(leftBits - rightBits);
    case Op::Multiply: return result(leftBits * rightBits);
    case Op::Divide: return left >= 0 && right > 0 ? result(left / right) : Expr();
    case Op::Remainder: return left >= 0 && right > 0 ? result(left % right) : Expr();
    case Op::Minimum: return result(less ? left : right);
    case Op::Maximum: return result(less ? right : left);
    case Op::Less: return boolean(less);
    case Op::LessEqual: return boolean(less || left == right);
    case Op::Equal: return boolean(left == right);
    case Op::And: return result(leftBits & rightBits);
    case Op::Or: return result(leftBits | rightBits);
    case Op::Xor: return result(leftBits ^ rightBits);
    case Op::Not: return result(type == Bool ? leftBits ^ 1 : ~leftBits);
    case Op::Negate: return result(-leftBits);
    default: return {};
  }
}

Expr simplifyLogic(Op op, const Expr& left, const Expr& right) {
  if (op == Op::Not) {
    if (left.op() == Op::Not) return left.operand(0);
    if (left.op() == Op::Less && left.operand(0).type() == Index) {
      return left.operand(1) <= left.operand(0);
    }
  }
  if (op != Op::And && op != Op::Or) return {};
  const int neutral = op == Op::And ? 1 : 0;
  const auto absorbs = [&](const Expr& whole, const Expr& part) {
    return whole == part || isNumber(part, neutral) || isNumber(whole, 1 - neutral) ||
           (whole.op() == op && (whole.operand(0) == part || whole.operand(1) == part));
  };
  if (absorbs(left, right)) return left;
  if (absorbs(right, left)) return right;
  return {};
}

/// The simpler equal of an operation on values, if there is one.
Expr simplify(Op op, ElementType type, const Exprs& operands) {
  const Expr& left = operands.front();
  const Expr& right = operands.back();
  if (operands.size() > 2) return {};
  if (left.real() && right.real()) return foldReals(op, type, *left.real(), *right.real());
  if (left.integer() && right.integer()) {
    return foldIntegers(op, type, *left.integer(), *right.integer());
  }
  if (op == Op::Exact && left.op() == Op::Exact) return left;
  if (type == Bool) return simplifyLogic(op, left, right);
  if ((op == Op::Multiply || op == Op::Divide) && isNumber(right, 1)) return left;
  if (op == Op::Multiply && isNumber(left, 1)) return right;
  // Adding zero changes only the sign of a zero.
  if ((op == Op::Add || op == Op::Subtract) && isNumber(right, 0)) return left;
  if (op == Op::Add && isNumber(left, 0)) return right;
  return {};
}

Expr select(Exprs operands) {
  const ElementType type = unify(std::span(operands).subspan(1));
  for (Expr& operand : operands) operand = canonical(operand);
  const Expr& condition = operands[0];
  SMALTI_CHECK(condition.type() == Bool);
  if (condition.integer()) return operands[isTrue(condition) ? 1 : 2];
  if (operands[1] == operands[2]) return operands[1];
  if (condition.op() == Op::Not) return where(condition.operand(0), operands[2], operands[1]);
  for (const int side : {1, 2}) {
    if (operands[side].op() == Op::Select && operands[side].operand(0) == condition) {
      operands[side] = Expr(operands[side].operand(side));
    }
  }
  // A masked load is already zero where its mask is false.
  if (operands[1].op() == Op::Load && operands[1].mask() == condition &&
      operands[2].op() == Op::Constant && operands[2].node().payload == 0) {
    return operands[1];
  }
  return intern({Op::Select, type, std::move(operands)});
}

Expr castConstant(const Expr& value, ElementType type) {
  if (const auto real = value.real()) {
    if (isFloat(type)) return realConstant(type, *real);
    if (type == Bool) return boolean(*real != 0);
    const double limit = std::ldexp(1.0, 8 * bytesOf(type) - 1);
    const bool fits = *real < limit && *real > (isSigned(type) ? -limit : -1);
    return fits ? integerConstant(type, static_cast<int64_t>(*real)) : Expr();
  }
  const int64_t integer = *value.integer();
  if (!isFloat(type)) return integerConstant(type, integer);
  if (value.type() == UInt64 && integer < 0) return {};
  return realConstant(type,
                      type == Float32 ? static_cast<float>(integer) : static_cast<double>(integer));
}

}  // namespace

Expr Expr::indexLiteral(int64_t value) {
  const auto make = [](int64_t it) { return intern({Op::Constant, Index, {}, it}); };
  // Most literals are small.
  constexpr int64_t least = -64, end = 1024;
  static const auto* small = [&] {
    auto* all = new Exprs;
    for (int64_t it = least; it < end; ++it) all->push_back(make(it));
    return all;
  }();
  if (value < least || value >= end) return make(value);
  return uncounted((*small)[value - least]);
}

Expr Expr::realLiteral(double value) { return realConstant(Float64, value); }

Expr integerConstant(ElementType type, int64_t value) {
  if (isFloat(type)) return realConstant(type, static_cast<double>(value));
  const int spare = 64 - 8 * bytesOf(type);
  const uint64_t bits = static_cast<uint64_t>(value) << spare;
  const int64_t wrapped =
      isSigned(type) ? static_cast<int64_t>(bits) >> spare : static_cast<int64_t>(bits >> spare);
  return intern({Op::Constant, type, {}, type == Bool ? int64_t{value != 0} : wrapped});
}

Expr realConstant(ElementType type, double value) {
  if (!isFloat(type)) return cast(value, type);
  if (type != Float64) value = static_cast<float>(value);
  return intern({Op::Constant, computeType(type), {}, std::bit_cast<int64_t>(value)});
}

Expr boolean(bool value) {
  static const auto* both = new Exprs{integerConstant(Bool, 0), integerConstant(Bool, 1)};
  return uncounted((*both)[value ? 1 : 0]);
}

Expr symbol(std::string name, Bounds bounds) {
  return canonical(intern({Op::Symbol, Index, {}, 0, std::move(name), bounds}));
}

Expr axis(int id, Expr extent) {
  return intern({Op::Axis, Index, canonicalIndices({std::move(extent)}), id});
}

Expr variable(int id, ElementType type, Exprs indices) {
  return intern({Op::Variable, computeType(type), std::move(indices), id});
}

Expr load(int tensor, ElementType type, Exprs indices, Expr mask) {
  SMALTI_CHECK(mask.type() == Bool);
  if (isNumber(mask, 0)) return integerConstant(type, 0);
  indices = canonicalIndices(std::move(indices));
  indices.push_back(std::move(mask));
  return intern({Op::Load, computeType(type), std::move(indices), tensor});
}

Expr checkedIndex(Expr integer, Expr extent, Expr mask) {
  SMALTI_CHECK(isInteger(integer.type()));
  if (isNumber(mask, 0)) return 0;
  const bool widened =
      integer.op() == Op::Cast && integer.type() == Int64 && integer.operand(0).type() == Index;
  if (integer.integer() || widened || integer.type() == Index) {
    Expr index = cast(integer, Index);
    if (isTrue(index >= 0) && isTrue(index < extent)) return canonical(index);
    integer = cast(index, Int64);
  }
  return intern(
      {Op::CheckedIndex, Index, {std::move(integer), std::move(extent), std::move(mask)}});
}

Expr apply(Op op, Exprs operands) {
  if (op == Op::Select) return select(std::move(operands));
  const ElementType type = unify(operands);
  if (type == Index) return applyToIndices(op, operands);
  SMALTI_CHECK(op != Op::FloorDivide && op != Op::Modulo);
  if (Expr simpler = simplify(op, type, operands); simpler.defined()) return simpler;
  const bool compares = op == Op::Less || op == Op::LessEqual || op == Op::Equal;
  return intern({op, compares ? Bool : type, std::move(operands)});
}

Expr cast(const Expr& value, ElementType type) {
  if (value.type() == type) return value;
  if (type != computeType(type)) {
    if (value.op() == Op::Narrow && value.narrowType() == type) return value;
    Expr wide = cast(value, Float32);
    if (isNumber(wide, 0) || isNumber(wide, 1)) return wide;
    return intern({Op::Narrow, Float32, {wide}, static_cast<int64_t>(type)});
  }
  if (canonical(value).op() == Op::Constant) {
    if (Expr folded = castConstant(canonical(value), type); folded.defined()) return folded;
  }
  if (value.op() == Op::Cast) {
    // A cast that lost nothing can be skipped.
    const Expr& inner = value.operand(0);
    if (inner.type() == Bool || (inner.type() == Index && value.type() == Int64)) {
      return cast(inner, type);
    }
  }
  return intern({Op::Cast, type, {value}});
}

Expr bitcast(const Expr& value, ElementType type) {
  if (value.type() == type) return value;
  // A Float16 is computed as a Float32, which may therefore stand opposite a UInt16.
  if (type == Float16) type = Float32;
  const bool ofHalf = std::minmax({type, value.type()}) == std::minmax({UInt16, Float32});
  SMALTI_CHECK(ofHalf || bytesOf(type) == bytesOf(value.type()));
  SMALTI_CHECK(type != Index && value.type() != Index);
  return intern({Op::Bitcast, type, {value}});
}

Expr withOperands(const Expr& expr, Exprs operands) {
  switch (expr.op()) {
    case Op::Constant:
    case Op::Symbol: return expr;
    case Op::Axis: return axis(expr.id(), operands[0]);
    case Op::Variable: return variable(expr.id(), expr.type(), std::move(operands));
    case Op::Load: {
      Expr mask = std::move(operands.back());
      operands.pop_back();
      return load(expr.id(), expr.type(), std::move(operands), std::move(mask));
    }
    case Op::CheckedIndex: return checkedIndex(operands[0], operands[1], operands[2]);
    case Op::Cast: return cast(operands[0], expr.type());
    case Op::Narrow: return cast(operands[0], expr.narrowType());
    case Op::Bitcast: return bitcast(operands[0], expr.type());
    default: return apply(expr.op(), std::move(operands));
  }
}

Expr operator+(const Expr& left, const Expr& right) { return apply(Op::Add, {left, right}); }
Expr operator-(const Expr& left, const Expr& right) { return apply(Op::Subtract, {left, right}); }
Expr operator*(const Expr& left, const Expr& right) { return apply(Op::Multiply, {left, right}); }

Expr operator/(const Expr& left, const Expr& right) {
  const bool indices = left.type() == Index && right.type() == Index;
  return apply(indices ? Op::FloorDivide : Op::Divide, {left, right});
}

Expr operator%(const Expr& left, const Expr& right) {
  const bool indices = left.type() == Index && right.type() == Index;
  return apply(indices ? Op::Modulo : Op::Remainder, {left, right});
}

Expr operator-(const Expr& value) { return apply(Op::Negate, {value}); }
Expr operator<(const Expr& left, const Expr& right) { return apply(Op::Less, {left, right}); }
Expr operator<=(const Expr& left, const Expr& right) { return apply(Op::LessEqual, {left, right}); }
Expr operator>(const Expr& left, const Expr& right) { return right < left; }
Expr operator>=(const Expr& left, const Expr& right) { return right <= left; }
Expr operator&(const Expr& left, const Expr& right) { return apply(Op::And, {left, right}); }
Expr operator|(const Expr& left, const Expr& right) { return apply(Op::Or, {left, right}); }
Expr operator!(const Expr& value) { return apply(Op::Not, {value}); }
Expr equal(const Expr& left, const Expr& right) { return apply(Op::Equal, {left, right}); }
Expr minimum(const Expr& left, const Expr& right) { return apply(Op::Minimum, {left, right}); }
Expr maximum(const Expr& left, const Expr& right) { return apply(Op::Maximum, {left, right}); }

Expr multiplyAdd(const Expr& left, const Expr& right, const Expr& addend) {
  if (!isFloat(left.type()) && !isFloat(right.type())) return left * right + addend;
  return apply(Op::MultiplyAdd, {left, right, addend});
}

Expr exact(const Expr& value) { return isFloat(value.type()) ? apply(Op::Exact, {value}) : value; }

Expr where(const Expr& condition, const Expr& ifTrue, const Expr& ifFalse) {
  return select({condition, ifTrue, ifFalse});
}

Expr ceilDivide(const Expr& dividend, const Expr& divisor) {
  return (dividend + divisor - 1) / divisor;
}

bool isTrue(const Expr& condition) { return condition.type() == Bool && condition.integer() == 1; }

}  // namespace smalti::internal::inline ops
