// The operations on tiles, and the types that they give.

#include <algorithm>

#include "engine/api/full/tracer.h"

namespace smalti::tile {
namespace {

using ops::Expr;
using ops::Exprs;
using ops::invalidInput;
using ops::Op;
using ops::Routine;
using Type = ops::ElementType;

/// What an operation makes of its operands' common type.
using Domain = Type (*)(Type);

Type anything(Type type) { return type; }
Type numbers(Type type) { return type == Type::Bool ? Type::Int64 : type; }
/// What a tile in memory can hold.
Type storable(Type type) { return type == Type::Index ? Type::Int64 : type; }
Type storableNumbers(Type type) { return storable(numbers(type)); }
Type floats(Type type) { return isFloat(type) ? type : Type::Float32; }
Type bits(Type type) {
  if (isFloat(type)) invalidInput("an operation on bits is given {}", nameOf(type));
  return storable(type);
}
Type shiftable(Type type) { return numbers(bits(type)); }

Type typeOf(const TileState& tile) {
  const bool openFloat = !tile.block && isFloat(tile.expr.type());
  return openFloat ? Type::Float32 : tile.expr.type();
}

Tile unary(const Tile& value, Domain domain, Op op) {
  return traced([&](Tracer& tracer) {
    const TileState& operand = tracer.open(value);
    if (!operand.block && op == Op::Negate && operand.expr.type() != Type::Bool)
      return Tracer::number(-operand.expr);
    return tracer.wrap(apply(op, {ops::cast(operand.expr, domain(typeOf(operand)))}));
  });
}

Tile binary(const Tile& left, const Tile& right, Domain domain,
            const std::function<Expr(const Expr&, const Expr&)>& operation) {
  return traced([&](Tracer& tracer) {
    const TileState &first = tracer.open(left), &second = tracer.open(right);
    const Type type = domain(commonType(first, second));
    return tracer.wrap(operation(ops::cast(first.expr, type), ops::cast(second.expr, type)));
  });
}

Tile binary(const Tile& left, const Tile& right, Domain domain, Op op) {
  return binary(left, right, domain,
                [op](const Expr& first, const Expr& second) { return apply(op, {first, second}); });
}

/// Outside an array every element is zero, so a zero divisor cannot be a fault.
Tile divide(const Tile& left, const Tile& right, Expr (*operation)(const Expr&, const Expr&)) {
  return binary(left, right, numbers, [&](const Expr& dividend, const Expr& divisor) {
    if (divisor.type() == Type::Index && !isTrue(divisor > 0))
      invalidInput("a size or a position is divided by what may not be positive");
    if (divisor.type() == Type::Index || isFloat(divisor.type()))
      return operation(dividend, divisor);
    const Expr zero = ops::integerConstant(divisor.type(), 0);
    return where(equal(divisor, zero), zero,
                 operation(dividend, where(equal(divisor, zero), 1, divisor)));
  });
}

Tile reduce(const Tile& value, const Tile& axis, Domain domain, ops::Combiner combiner) {
  return traced([&](Tracer& tracer) {
    const TileState& operand = tracer.open(value);
    const Expr term = ops::cast(operand.expr, domain(typeOf(operand)));
    const Exprs over = tracer.axisOf(axis);
    if (over.empty()) return tracer.wrap(term);
    Exprs kept = tracer.axesOf({term, over[0]});
    std::erase(kept, over[0]);
    const Expr result = tracer.newTile(kept, term.type());
    tracer.add(Routine::Fold{result, combiner, term, {over[0], over[0].extent()}});
    return tracer.wrap(result);
  });
}

/// The other axis of a matrix that has `k`; nothing if `operand` is not such a matrix.
Expr sideOf(const Tracer& tracer, const Expr& operand, const Expr& k) {
  Exprs axes = tracer.axesOf({operand});
  return std::erase(axes, k) == 1 && axes.size() == 1 ? axes[0] : Expr();
}

Tile declare(const std::vector<Tile>& axes, const Tile& initial) {
  return traced([&](Tracer& tracer) {
    const TileState& state = tracer.open(initial);
    const Expr value = ops::cast(state.expr, storable(typeOf(state)));
    Exprs roots{value};
    for (const Tile& axis : axes) std::ranges::copy(tracer.axisOf(axis), std::back_inserter(roots));
    const Expr storage = tracer.newTile(tracer.axesOf(roots), value.type());
    tracer.add(Routine::Assign{storage, value});
    return tracer.wrap(storage);
  });
}

}  // namespace

Type commonType(const TileState& left, const TileState& right) {
  if (!left.block && right.block) return commonType(right, left);
  const Type first = typeOf(left), second = typeOf(right);
  if (first == second) return first;
  if (isFloat(first) || isFloat(second)) return std::max(floats(first), floats(second));
  if (first == Type::Bool || second == Type::Bool) return first == Type::Bool ? second : first;
  // A whole number takes a tile's type only if it fits.
  if (!right.block && ops::cast(right.expr, first).integer() == right.expr.integer()) return first;
  const Type one = storable(first), other = storable(second);
  if (isSigned(one) == isSigned(other)) return std::max(one, other);
  const Type withSign = isSigned(one) ? one : other, without = isSigned(one) ? other : one;
  if (bytesOf(withSign) > bytesOf(without)) return withSign;
  return without == Type::UInt64 ? without : Type::Int64;
}

Tile::Tile(bool value) : Tile(Tracer::number(ops::boolean(value))) {}
Tile::Tile(int64_t value) : Tile(Tracer::number(value)) {}
Tile::Tile(double value) : Tile(Tracer::number(value)) {}

Tile operator+(const Tile& left, const Tile& right) {
  return binary(left, right, numbers, Op::Add);
}
Tile operator-(const Tile& left, const Tile& right) {
  return binary(left, right, numbers, Op::Subtract);
}
Tile operator*(const Tile& left, const Tile& right) {
  return binary(left, right, numbers, Op::Multiply);
}
Tile operator/(const Tile& left, const Tile& right) { return divide(left, right, ops::operator/); }
Tile operator%(const Tile& left, const Tile& right) { return divide(left, right, ops::operator%); }
Tile operator-(const Tile& value) { return unary(value, numbers, Op::Negate); }
Tile operator==(const Tile& left, const Tile& right) {
  return binary(left, right, anything, Op::Equal);
}
Tile operator!=(const Tile& left, const Tile& right) { return !(left == right); }
Tile operator<(const Tile& left, const Tile& right) {
  return binary(left, right, numbers, Op::Less);
}
Tile operator<=(const Tile& left, const Tile& right) {
  return binary(left, right, numbers, Op::LessEqual);
}
Tile operator>(const Tile& left, const Tile& right) { return right < left; }
Tile operator>=(const Tile& left, const Tile& right) { return right <= left; }
Tile operator&(const Tile& left, const Tile& right) { return binary(left, right, bits, Op::And); }
Tile operator|(const Tile& left, const Tile& right) { return binary(left, right, bits, Op::Or); }
Tile operator^(const Tile& left, const Tile& right) { return binary(left, right, bits, Op::Xor); }
Tile operator<<(const Tile& value, const Tile& bits) {
  return binary(value, bits, shiftable, Op::ShiftLeft);
}
Tile operator>>(const Tile& value, const Tile& bits) {
  return binary(value, bits, shiftable, Op::ShiftRight);
}
Tile operator!(const Tile& value) {
  return traced([&](Tracer& tracer) { return tracer.wrap(!tracer.conditionOf(value)); });
}

Tile where(const Tile& condition, const Tile& ifTrue, const Tile& ifFalse) {
  return binary(ifTrue, ifFalse, anything, [&](const Expr& first, const Expr& second) {
    const Expr test = Tracer::current().conditionOf(condition);
    const bool ofData = has(test, Op::Load) || has(test, Op::Variable);
    const Type type = ofData ? storable(first.type()) : first.type();
    return ops::where(test, ops::cast(first, type), ops::cast(second, type));
  });
}

Tile minimum(const Tile& left, const Tile& right) {
  return binary(left, right, numbers, Op::Minimum);
}
Tile maximum(const Tile& left, const Tile& right) {
  return binary(left, right, numbers, Op::Maximum);
}
Tile ceilDivide(const Tile& dividend, const Tile& divisor) {
  return (dividend + divisor - 1) / divisor;
}

Tile cast(const Tile& value, ElementType type) {
  return traced([&](Tracer& tracer) {
    const TileState& operand = tracer.open(value);
    const Type wanted = detail::toEngine(type);
    return tracer.wrap(operand.held == wanted ? operand.expr : ops::cast(operand.expr, wanted),
                       wanted);
  });
}

Tile abs(const Tile& value) { return unary(value, storableNumbers, Op::Abs); }
Tile floor(const Tile& value) { return unary(value, floats, Op::Floor); }
Tile ceil(const Tile& value) { return unary(value, floats, Op::Ceil); }
Tile roundEven(const Tile& value) { return unary(value, floats, Op::RoundEven); }
Tile sqrt(const Tile& value) { return unary(value, floats, Op::Sqrt); }
Tile exp(const Tile& value) { return unary(value, floats, Op::Exp); }
Tile log(const Tile& value) { return unary(value, floats, Op::Log); }
Tile sin(const Tile& value) { return unary(value, floats, Op::Sin); }
Tile cos(const Tile& value) { return unary(value, floats, Op::Cos); }
Tile tanh(const Tile& value) { return unary(value, floats, Op::Tanh); }
Tile erf(const Tile& value) { return unary(value, floats, Op::Erf); }
Tile pow(const Tile& base, const Tile& exponent) {
  return binary(base, exponent, floats, Op::Power);
}

Tile reduceSum(const Tile& value, const Tile& axis) {
  return reduce(value, axis, storableNumbers, ops::Combiner::Sum);
}
Tile reduceProduct(const Tile& value, const Tile& axis) {
  return reduce(value, axis, storableNumbers, ops::Combiner::Product);
}
Tile reduceMin(const Tile& value, const Tile& axis) {
  return reduce(value, axis, storableNumbers, ops::Combiner::Minimum);
}
Tile reduceMax(const Tile& value, const Tile& axis) {
  return reduce(value, axis, storableNumbers, ops::Combiner::Maximum);
}

Tile dot(const Tile& left, const Tile& right, const Tile& axis) {
  return traced([&](Tracer& tracer) {
    const TileState &first = tracer.open(left), &second = tracer.open(right);
    const Type type = commonType(first, second);
    if (!isFloat(type)) invalidInput("dot takes floats, and is given {}", nameOf(type));
    const Exprs k = tracer.axisOf(axis);
    const Expr m = k.empty() ? Expr() : sideOf(tracer, first.expr, k[0]);
    const Expr n = k.empty() ? Expr() : sideOf(tracer, second.expr, k[0]);
    if (!m.defined() || !n.defined() || m == n) return reduceSum(left * right, axis);
    const Expr result = tracer.newTile(tracer.axesOf({m, n}), type);
    tracer.add(Routine::Dot{result, m, n, k[0], ops::cast(first.expr, type),
                            ops::cast(second.expr, type),
                            first.held == second.held ? first.held : type});
    return tracer.wrap(result);
  });
}

int64_t fixed(const Tile& size) {
  return traced([&](Tracer& tracer) {
    const Expr value = tracer.sizeOf(size, "what is fixed");
    if (!value.integer()) {
      ops::unsupported("the kernel must know {}, which needs the inputs' shapes to be pinned",
                       toString(value));
    }
    return *value.integer();
  });
}

Variable::Variable(const Tile& initial) : storage_(declare({}, initial)) {}
Variable::Variable(const std::vector<Tile>& axes, const Tile& initial)
    : storage_(declare(axes, initial)) {}

Variable& Variable::operator=(const Tile& value) {
  traced([&](Tracer& tracer) {
    const TileState &storage = tracer.open(storage_), &given = tracer.open(value);
    const Type type = storage.expr.type();
    if (commonType(storage, given) != type) {
      invalidInput("a Variable of {} is assigned {}; cast one or the other", nameOf(type),
                   nameOf(storable(typeOf(given))));
    }
    if (tracer.axesOf({storage.expr, given.expr}) != storage.expr.operands())
      invalidInput("a Variable is assigned a tile with an axis that it was not made with");
    tracer.add(Routine::Assign{storage.expr, ops::cast(given.expr, type)});
  });
  return *this;
}

// Most of these copies are dropped again, by ops::simplify.
Variable::operator Tile() const { return declare({}, storage_); }

}  // namespace smalti::tile
