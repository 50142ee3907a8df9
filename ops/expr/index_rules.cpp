// The simplification rules of Index expressions. Each states the identity that it applies.

#include <algorithm>
#include <numeric>
#include <ranges>

#include "ops/expr/expr_node.h"
#include "ops/expr/polynomial.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

Polynomial number(int64_t value) { return Polynomial(Term{value}); }

Expr node(Op op, const Expr& left, const Expr& right, ElementType type = ElementType::Index) {
  return intern({op, type, {left, right}});
}

/// The largest value of an atom, in terms of what it ranges over.
std::optional<Polynomial> ceilingOf(const Expr& atom) {
  if (atom.op() == Op::Axis) return Polynomial(atom.extent()) - number(1);
  if (atom.op() == Op::Modulo) return Polynomial(atom.operand(1)) - number(1);
  return std::nullopt;
}

/// c * x for the term c * m * (x / m), where x is over symbols alone.
std::optional<Polynomial> beforeRounding(const Term& term) {
  if (term.atoms.size() != 1 || term.atoms[0].op() != Op::FloorDivide) return std::nullopt;
  const Expr& size = term.atoms[0].operand(0);
  const auto by = term.atoms[0].operand(1).integer();
  const auto isSymbol = [](const Expr& atom) { return atom.op() == Op::Symbol; };
  const Polynomial whole(size);
  if (!by || term.coefficient % *by != 0 ||
      !std::ranges::all_of(whole.terms(),
                           [&](const Term& it) { return std::ranges::all_of(it.atoms, isSymbol); }))
    return std::nullopt;
  return number(term.coefficient / *by) * whole;
}

/// c * a for the term c * min(a, b), where a cancels against another term of `sum`.
std::optional<Polynomial> beforeClamping(const Term& term, const Polynomial& sum) {
  if (term.atoms.size() != 1 || term.atoms[0].op() != Op::Minimum) return std::nullopt;
  for (const Expr& limit : term.atoms[0].operands()) {
    if (limit.integer()) continue;
    Polynomial whole = number(term.coefficient) * Polynomial(limit);
    const auto cancels = [&](const Term& own) {
      return std::ranges::any_of(sum.terms(), [&](const Term& it) {
        return own.atoms.empty() || (it.atoms == own.atoms && it.coefficient == -own.coefficient);
      });
    };
    if (std::ranges::all_of(whole.terms(), cancels)) return whole;
  }
  return std::nullopt;
}

/// Tries intervals, and then again with each subtracted position at the end of its range, where
/// symbols may cancel.
bool provedNonNegative(const Polynomial& value, int attempts = 4) {
  if (value.bounds().low >= 0) return true;
  if (attempts == 0) return false;
  Polynomial lowered;
  bool changed = false;
  for (const Term& term : value.terms()) {
    const bool falls =
        term.coefficient < 0 && std::all_of(
                                    term.atoms.begin(), term.atoms.end(),
                                    [](const Expr& atom) { return atom.bounds().low >= 0; });
    std::optional<Polynomial> size = falls ? beforeRounding(term) : std::nullopt;
    if (!size && term.coefficient < 0) size = beforeClamping(term, value);
    if (size) {
      lowered = lowered + *size;
      changed = true;
      continue;
    }
    Polynomial least = number(term.coefficient);
    for (const Expr& atom : term.atoms) {
      auto ceiling = falls ? ceilingOf(atom) : std::nullopt;
      // Intervals already cover constant ranges, and without overflow.
      if (ceiling && term.atoms.size() == 1 && ceiling->isConstant()) ceiling.reset();
      changed |= ceiling.has_value();
      least = least * ceiling.value_or(Polynomial(atom));
    }
    lowered = lowered + least;
  }
  return changed && provedNonNegative(lowered, attempts - 1);
}

bool provedWithin(const Polynomial& value, const Polynomial& extent) {
  return provedNonNegative(value) && provedNonNegative(extent - value - number(1));
}

/// value == divisor * quotient + rest
struct Division {
  Polynomial quotient;
  Polynomial rest;
};

Division takeMultiples(const Polynomial& value, const Polynomial& divisor) {
  Division result{{}, value};
  const Term& leading = divisor.terms().front();
  for (const Term& term : value.terms()) {
    const auto factor = divideExactly(term, leading);
    const auto& left = result.rest.terms();
    if (!factor || std::find(left.begin(), left.end(), term) == left.end()) continue;
    Polynomial rest = result.rest - Polynomial(*factor) * divisor;
    if (rest.terms().size() > left.size()) continue;
    result.quotient += *factor;
    result.rest = std::move(rest);
  }
  if (leading.atoms.empty()) {
    const int64_t whole = floorOf(result.rest.constant(), leading.coefficient);
    result.quotient += Term{whole};
    result.rest = result.rest - number(whole) * divisor;
  }
  return result;
}

/// Finds value == factor * high + low, with `factor` dividing the divisor and low in [0, factor).
struct Digits {
  Expr factor;
  Expr cofactor;
  Expr high;
  Expr low;
};

std::optional<Digits> splitLowDigit(const Polynomial& value, const Polynomial& divisor) {
  Term whole = divisor.terms().front();
  for (const Term& term : divisor.terms() | std::views::drop(1)) whole = commonFactor(term, whole);
  Term commonToAll = whole;
  std::vector<Term> factors;
  for (const Term& term : value.terms()) {
    if (term.atoms.empty()) continue;
    factors.push_back(commonFactor(term, whole));
    commonToAll = commonFactor(term, commonToAll);
  }
  factors.push_back(commonToAll);
  for (const Term& factor : factors) {
    if (factor == Term{1} || divisor.terms() == std::vector{factor}) continue;
    const Division parts = takeMultiples(value, Polynomial(factor));
    if (!provedWithin(parts.rest, Polynomial(factor))) continue;
    Polynomial cofactor;
    for (const Term& term : divisor.terms()) cofactor += *divideExactly(term, factor);
    return Digits{Polynomial(factor).toExpr(), cofactor.toExpr(), parts.quotient.toExpr(),
                  parts.rest.toExpr()};
  }
  return std::nullopt;
}

std::optional<Expr> exactQuotient(const Expr& value, const Polynomial& divisor) {
  const Division parts = takeMultiples(Polynomial(value), divisor);
  if (!parts.rest.terms().empty()) return std::nullopt;
  return parts.quotient.toExpr();
}

bool isBare(const Term& term, Op op) {
  return term.coefficient == 1 && term.atoms.size() == 1 && term.atoms[0].op() == op;
}

Expr floorDivide(const Expr& dividend, const Expr& by) {
  const Polynomial divisor(by);
  const auto [quotient, rest] = takeMultiples(Polynomial(dividend), divisor);
  Expr whole = quotient.toExpr();
  if (rest.terms().empty() || provedWithin(rest, divisor)) return whole;
  // (f * high + low) / (f * c) == high / c
  if (const auto digits = splitLowDigit(rest, divisor)) {
    return whole + digits->high / digits->cofactor;
  }
  for (const Term& term : rest.terms()) {
    if (isBare(term, Op::FloorDivide)) {
      // (x / a + y) / d == (x + a * y) / (a * d)
      const Expr& inner = term.atoms[0];
      const Expr others = (rest - Polynomial(term)).toExpr();
      return whole + (inner.operand(0) + inner.operand(1) * others) / (inner.operand(1) * by);
    }
    if (isBare(term, Op::Modulo) && rest.terms().size() == 1) {
      // x % (d * n) / d == x / d % n
      const Expr& inner = term.atoms[0];
      if (const auto count = exactQuotient(inner.operand(1), divisor)) {
        return whole + inner.operand(0) / by % *count;
      }
    }
  }
  return whole + node(Op::FloorDivide, rest.toExpr(), divisor.toExpr());
}

Expr modulo(const Expr& dividend, const Expr& by) {
  const Polynomial divisor(by);
  const Polynomial rest = takeMultiples(Polynomial(dividend), divisor).rest;
  if (rest.terms().empty() || provedWithin(rest, divisor)) return rest.toExpr();
  // (f * high + low) % (f * c) == f * (high % c) + low
  if (const auto digits = splitLowDigit(rest, divisor)) {
    return digits->factor * (digits->high % digits->cofactor) + digits->low;
  }
  // (c * (x % m) + y) % d == (c * x + y) % d, where d divides c * m
  for (const Term& term : rest.terms()) {
    if (term.atoms.size() != 1 || term.atoms[0].op() != Op::Modulo) continue;
    const Expr& inner = term.atoms[0];
    if (!exactQuotient(inner.operand(1) * term.coefficient, divisor)) continue;
    return ((rest - Polynomial(term)).toExpr() + inner.operand(0) * term.coefficient) % by;
  }
  return Polynomial(node(Op::Modulo, rest.toExpr(), divisor.toExpr())).toExpr();
}

bool includes(const Polynomial& sum, const Polynomial& part) {
  return std::all_of(part.terms().begin(), part.terms().end(), [&](const Term& term) {
    return std::find(sum.terms().begin(), sum.terms().end(), term) != sum.terms().end();
  });
}

/// Joins the digit `low`, which occurs in `sum` times `weight`, to the digit above it.
std::optional<Polynomial> joinDigit(const Polynomial& sum, const Expr& low, const Term& weight,
                                    const Exprs& digits) {
  const Expr& number = low.operand(0);
  const Expr& radix = low.operand(1);
  const Polynomial carry(number / radix);
  const auto replace = [&](const Polynomial& high,
                           const auto& joined) -> std::optional<Polynomial> {
    const Polynomial pair = Polynomial(weight) * (high * Polynomial(radix) + Polynomial(low));
    if (!includes(sum, pair)) return std::nullopt;
    return sum - pair + Polynomial(weight) * Polynomial(joined());
  };
  // x / m * m + x % m == x
  if (auto result = replace(carry, [&] { return number; })) return result;
  // The same, where the remainder has lost a modulo that the quotient keeps.
  for (const Expr& high : digits) {
    if (high.op() != Op::FloorDivide || high.operand(1) != radix || high.operand(0) == number ||
        high.operand(0) % radix != low) {
      continue;
    }
    if (auto result = replace(Polynomial(high), [&] { return high.operand(0); })) return result;
  }
  // (x / m + y) % n * m + x % m == (x + m * y) % (m * n)
  for (const Expr& high : digits) {
    if (high.op() != Op::Modulo || high == low) continue;
    const Polynomial above(high.operand(0));
    if (!includes(above, carry)) continue;
    const auto joined = [&] {
      return (number + radix * (above - carry).toExpr()) % (radix * high.operand(1));
    };
    if (auto result = replace(Polynomial(high), joined)) return result;
  }
  return std::nullopt;
}

Expr joinDigits(const Polynomial& sum, int attempts = 8) {
  Exprs digits;
  for (const Term& term : sum.terms()) {
    for (const Expr& atom : term.atoms) {
      if (atom.op() == Op::Modulo || atom.op() == Op::FloorDivide) digits.push_back(atom);
    }
  }
  if (digits.size() < 2 || attempts == 0) return sum.toExpr();
  for (const Term& term : sum.terms()) {
    for (const Expr& atom : term.atoms) {
      if (atom.op() != Op::Modulo) continue;
      const auto joined = joinDigit(sum, atom, *divideExactly(term, {1, {atom}}), digits);
      if (joined && joined->toExpr() != sum.toExpr()) return joinDigits(*joined, attempts - 1);
    }
  }
  return sum.toExpr();
}

/// `op(positive terms, negated negative terms)`
Expr compareWithZero(Op op, const Polynomial& difference) {
  Polynomial left;
  for (const Term& term : difference.terms()) {
    if (term.coefficient > 0) left += term;
  }
  return node(op, left.toExpr(), (left - difference).toExpr(), ElementType::Bool);
}

Expr isNegative(const Polynomial& value) {
  if (provedNonNegative(value)) return boolean(false);
  if (provedNonNegative(number(-1) - value)) return boolean(true);
  // f * high + low < 0 is high < 0, for low in [0, f). Neighbouring elements then share one mask.
  std::vector<int64_t> sizes;
  for (const Term& term : value.terms()) {
    if (!term.atoms.empty()) sizes.push_back(std::abs(term.coefficient));
  }
  std::sort(sizes.begin(), sizes.end(), std::greater());
  int64_t factor = 0;
  for (const int64_t size : sizes) {
    factor = std::gcd(factor, size);
    if (factor == 1) break;
    const Division parts = takeMultiples(value, number(factor));
    if (provedWithin(parts.rest, number(factor))) return isNegative(parts.quotient);
  }
  return compareWithZero(Op::Less, value);
}

Expr isZero(const Polynomial& value) {
  if (value.terms().empty()) return boolean(true);
  if (provedNonNegative(value - number(1)) || provedNonNegative(number(-1) - value)) {
    return boolean(false);
  }
  return compareWithZero(Op::Equal, value.terms()[0].coefficient > 0 ? value : number(0) - value);
}

Expr extreme(Op op, const Expr& left, const Expr& right) {
  const bool least = op == Op::Minimum;
  if (isTrue(left <= right)) return Polynomial(least ? left : right).toExpr();
  if (isTrue(right <= left)) return Polynomial(least ? right : left).toExpr();
  const bool swap = left.integer() || (!right.integer() && right.hash() < left.hash());
  const Expr& first = swap ? right : left;
  const Expr& second = swap ? left : right;
  if (first.op() == op && first.operand(1).integer() && second.integer()) {
    return extreme(op, first.operand(0), extreme(op, first.operand(1), second));
  }
  return node(op, first, second);
}

/// Far from zero, as a slice's open end is, a constant cannot be subtracted without overflow.
bool isHuge(const Expr& index) {
  return index.integer() && std::abs(index.bounds().low) == Bounds::unbounded;
}

Expr less(const Expr& left, const Expr& right, bool orEqual) {
  if (left.integer() && right.integer()) {
    return boolean(orEqual ? *left.integer() <= *right.integer()
                           : *left.integer() < *right.integer());
  }
  if (isHuge(left)) return boolean(*left.integer() < 0);
  if (isHuge(right)) return boolean(*right.integer() > 0);
  return isNegative(Polynomial(left) - Polynomial(right) - number(orEqual ? 1 : 0));
}

Expr simplified(Op op, const Exprs& operands) {
  const Expr& left = operands.front();
  const Expr& right = operands.back();
  switch (op) {
    case Op::Add:
    case Op::Multiply: {
      Polynomial result(left);
      for (const Expr& operand : std::span(operands).subspan(1)) {
        result = op == Op::Add ? result + Polynomial(operand) : result * Polynomial(operand);
      }
      return op == Op::Add ? joinDigits(result) : result.toExpr();
    }
    case Op::Subtract: return joinDigits(Polynomial(left) - Polynomial(right));
    case Op::Negate: return (number(0) - Polynomial(left)).toExpr();
    case Op::Abs: return maximum(left, -left);
    case Op::FloorDivide:
    case Op::Modulo:
      // A divisor of zero is the extent of an empty tensor, whose indices are never evaluated.
      if (right.bounds() == Bounds{0, 0}) return 0;
      SMALTI_CHECK(right.bounds().high > 0);
      return op == Op::Modulo ? modulo(left, right) : floorDivide(left, right);
    case Op::Minimum:
    case Op::Maximum: return extreme(op, left, right);
    case Op::Less: return less(left, right, false);
    case Op::LessEqual: return less(left, right, true);
    case Op::Equal:
      if (isHuge(left) || isHuge(right)) return boolean(left == right);
      return isZero(Polynomial(left) - Polynomial(right));
    default: internalError("operation {} does not apply to an index", static_cast<int>(op));
  }
}

}  // namespace

Expr applyToIndices(Op op, const Exprs& operands) {
  if (operands.size() != 2) return simplified(op, operands);
  return remembered(op, operands[0], operands[1], [&] { return simplified(op, operands); });
}

}  // namespace smalti::internal::inline ops
