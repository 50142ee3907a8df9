#include "ops/expr/polynomial.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <tuple>

#include "ops/expr/expr_node.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

/// Far above any real size, and low enough that repeated squaring is refused at once.
constexpr size_t highestDegree = 32;
constexpr size_t mostProducts = 4096;

/// Axes come in the order of their ids, so that offsets print as one would write them.
bool atomBefore(const Expr& left, const Expr& right) {
  const auto key = [](const ExprNode& node) {
    return std::tuple(node.op != Op::Axis, node.op, node.payload, node.hash);
  };
  return key(left.node()) < key(right.node());
}

bool termBefore(const Term& left, const Term& right) {
  if (left.atoms.size() != right.atoms.size()) return left.atoms.size() > right.atoms.size();
  return std::lexicographical_compare(left.atoms.begin(), left.atoms.end(), right.atoms.begin(),
                                      right.atoms.end(), atomBefore);
}

int64_t narrow(__int128 value) {
  if (value != static_cast<int64_t>(value)) invalidInput("a size overflows 64 bits");
  return static_cast<int64_t>(value);
}

Term termOf(const Expr& expr) {
  Term term;
  const auto multiply = [&](const Expr& factor) {
    if (const auto value = factor.integer()) {
      term.coefficient = narrow(__int128{term.coefficient} * *value);
    } else if (factor.bounds().low == factor.bounds().high) {
      term.coefficient = narrow(__int128{term.coefficient} * factor.bounds().low);
    } else {
      term.atoms.push_back(factor);
    }
  };
  if (expr.op() != Op::Multiply) {
    multiply(expr);
  } else {
    term.atoms.reserve(expr.operands().size());
    for (const Expr& factor : expr.operands()) multiply(factor);
  }
  return term;
}

Expr join(Op op, Exprs operands) {
  if (operands.size() == 1) return operands[0];
  return intern({op, ElementType::Index, std::move(operands)});
}

}  // namespace

Polynomial::Polynomial(Term term) {
  if (term.coefficient != 0) terms_.push_back(std::move(term));
}

Polynomial::Polynomial(const Expr& index) {
  if (index.op() != Op::Add) {
    *this += termOf(index);
  } else {
    terms_.reserve(index.operands().size());
    for (const Expr& term : index.operands()) terms_.push_back(termOf(term));
  }
}

int64_t Polynomial::constant() const {
  return !terms_.empty() && terms_.back().atoms.empty() ? terms_.back().coefficient : 0;
}

Expr Polynomial::toExpr() const {
  if (terms_.empty()) return 0;
  Exprs sum;
  sum.reserve(terms_.size());
  for (const Term& term : terms_) {
    if (term.coefficient == 1 && term.atoms.size() == 1) {
      sum.push_back(term.atoms[0]);
      continue;
    }
    Exprs factors;
    factors.reserve(term.atoms.size() + 1);
    factors.assign(term.atoms.begin(), term.atoms.end());
    if (term.coefficient != 1 || factors.empty()) factors.emplace_back(term.coefficient);
    sum.push_back(join(Op::Multiply, std::move(factors)));
  }
  return join(Op::Add, std::move(sum));
}

Bounds Polynomial::bounds() const {
  Bounds sum{0, 0};
  for (const Term& term : terms_) {
    Bounds product{1, 1};
    for (const Expr& atom : term.atoms) product = productBounds(product, atom.bounds());
    sum = sumBounds(sum, productBounds(product, {term.coefficient, term.coefficient}));
  }
  return sum;
}

Polynomial& Polynomial::operator+=(const Term& term) {
  if (term.coefficient == 0) return *this;
  const auto place = std::lower_bound(terms_.begin(), terms_.end(), term, termBefore);
  if (place == terms_.end() || place->atoms != term.atoms) {
    terms_.insert(place, term);
    return *this;
  }
  place->coefficient = narrow(__int128{place->coefficient} + term.coefficient);
  if (place->coefficient == 0) terms_.erase(place);
  return *this;
}

Polynomial Polynomial::operator+(const Polynomial& other) const {
  Polynomial sum = *this;
  for (const Term& term : other.terms_) sum += term;
  return sum;
}

Polynomial Polynomial::operator-(const Polynomial& other) const {
  Polynomial difference = *this;
  for (const Term& term : other.terms_)
    difference += {narrow(-__int128{term.coefficient}), term.atoms};
  return difference;
}

Polynomial Polynomial::operator*(const Polynomial& other) const {
  const auto degreeOf = [](const std::vector<Term>& terms) {
    return terms.empty() ? 0 : terms.front().atoms.size();
  };
  if (degreeOf(terms_) + degreeOf(other.terms_) > highestDegree ||
      terms_.size() * other.terms_.size() > mostProducts) {
    unsupported("a size is a polynomial of more than degree {} or {} terms", highestDegree,
                mostProducts);
  }
  Polynomial product;
  for (const Term& left : terms_) {
    for (const Term& right : other.terms_) {
      Term term{narrow(__int128{left.coefficient} * right.coefficient)};
      std::merge(left.atoms.begin(), left.atoms.end(), right.atoms.begin(), right.atoms.end(),
                 std::back_inserter(term.atoms), atomBefore);
      product += term;
    }
  }
  return product;
}

std::optional<Term> divideExactly(const Term& dividend, const Term& divisor) {
  if (__int128{dividend.coefficient} % divisor.coefficient != 0) return std::nullopt;
  Term quotient{narrow(__int128{dividend.coefficient} / divisor.coefficient)};
  std::set_difference(dividend.atoms.begin(), dividend.atoms.end(), divisor.atoms.begin(),
                      divisor.atoms.end(), std::back_inserter(quotient.atoms), atomBefore);
  if (quotient.atoms.size() + divisor.atoms.size() != dividend.atoms.size()) return std::nullopt;
  return quotient;
}

Term commonFactor(const Term& left, const Term& right) {
  Term common{std::gcd(left.coefficient, right.coefficient)};
  std::set_intersection(left.atoms.begin(), left.atoms.end(), right.atoms.begin(),
                        right.atoms.end(), std::back_inserter(common.atoms), atomBefore);
  return common;
}

}  // namespace smalti::internal::inline ops
