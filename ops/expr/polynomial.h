#pragma once

// The canonical form of an Index, for the files that implement Expr.

#include <optional>
#include <vector>

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

struct Term {
  int64_t coefficient = 1;
  Exprs atoms;  ///< Sorted; repeated for a power

  bool operator==(const Term&) const = default;
};

/// A sum of terms with distinct atoms and no zero coefficient, highest degree first.
class Polynomial {
 public:
  Polynomial() = default;
  explicit Polynomial(Term term);
  explicit Polynomial(const Expr& index);

  const std::vector<Term>& terms() const { return terms_; }
  int64_t constant() const;
  bool isConstant() const { return terms_.empty() || terms_.front().atoms.empty(); }
  Expr toExpr() const;
  /// Those of toExpr(), without making it.
  Bounds bounds() const;

  Polynomial& operator+=(const Term& term);
  Polynomial operator+(const Polynomial& other) const;
  Polynomial operator-(const Polynomial& other) const;
  Polynomial operator*(const Polynomial& other) const;

 private:
  std::vector<Term> terms_;
};

/// dividend / divisor, if that leaves no remainder whatever the atoms are.
std::optional<Term> divideExactly(const Term& dividend, const Term& divisor);
Term commonFactor(const Term& left, const Term& right);

/// Rounds toward minus infinity; `divisor` is positive.
constexpr int64_t floorOf(int64_t dividend, int64_t divisor) {
  return dividend / divisor - (dividend % divisor < 0 ? 1 : 0);
}

/// An arithmetic operation or comparison on Index operands, simplified.
Expr applyToIndices(Op op, const Exprs& operands);

}  // namespace smalti::internal::inline ops
