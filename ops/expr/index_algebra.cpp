#include "ops/expr/index_algebra.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "ops/expr/expr_node.h"
#include "ops/expr/expr_walk.h"
#include "ops/expr/polynomial.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {

int64_t evaluate(const Expr& expr, const SymbolValues& values) {
  if (const auto value = expr.integer()) return *value;
  const Expr result = rewrite(expr, [&](const Expr& node) {
    const auto found = node.op() == Op::Symbol ? values.find(node.name()) : values.end();
    return found == values.end() ? node : Expr(found->second);
  });
  if (!result.integer()) internalError("{} has no value", toString(result));
  return *result.integer();
}

std::vector<int64_t> evaluate(const Shape& shape, const SymbolValues& values) {
  return mapped(shape, [&](const Expr& dimension) { return evaluate(dimension, values); });
}

Bounds boundsWithin(const Expr& index, const SymbolValues& limits) {
  std::unordered_map<Expr, Bounds> known;
  const std::function<Bounds(const Expr&)> boundsOf = [&](const Expr& node) {
    if (const auto found = known.find(node); found != known.end()) return found->second;
    Bounds bounds = deriveBounds(node.node(), boundsOf);
    if (node.op() == Op::Symbol && limits.contains(node.name())) {
      bounds.high = std::clamp(limits.at(node.name()), bounds.low, bounds.high);
    }
    return known[node] = bounds;
  };
  return boundsOf(index);
}

Exprs termsOf(const Expr& index) {
  if (index.op() == Op::Add) return index.operands();
  return index.integer() == 0 ? Exprs() : Exprs{index};
}

int64_t constantTerm(const Expr& index) {
  return (index.op() == Op::Add ? index.operands().back() : index).integer().value_or(0);
}

int64_t knownMultiple(const Expr& index) {
  const Polynomial sum(index);
  int64_t multiple = 0;
  for (const Term& term : sum.terms()) multiple = std::gcd(multiple, term.coefficient);
  return multiple;
}

std::optional<Expr> strideOf(const Expr& index, const Expr& position) {
  const Polynomial sum(index);
  Polynomial stride;
  for (const Term& term : sum.terms()) {
    const auto factor = divideExactly(term, {1, {position}});
    for (const Expr& atom : factor ? factor->atoms : term.atoms) {
      if (contains(atom, position)) return std::nullopt;
    }
    if (factor) stride += *factor;
  }
  return stride.toExpr();
}

Expr product(std::span<const Expr> factors) {
  return std::accumulate(factors.begin(), factors.end(), Expr(1), std::multiplies());
}

Exprs extentsOf(std::span<const Expr> axes) { return mapped(axes, &Expr::extent); }

Exprs axesOf(const Shape& shape, int firstId) {
  Exprs axes;
  for (const Expr& extent : shape) axes.push_back(axis(firstId++, extent));
  return axes;
}

Expr flatten(std::span<const Expr> indices, const Shape& shape) {
  SMALTI_CHECK(indices.size() == shape.size());
  Expr offset = 0;
  for (size_t dimension = 0; dimension < shape.size(); ++dimension) {
    offset = offset * shape[dimension] + indices[dimension];
  }
  return offset;
}

Exprs unflatten(const Expr& offset, const Shape& shape) {
  Exprs indices(shape.size());
  Expr rest = offset;
  for (size_t dimension = shape.size(); dimension-- > 1;) {
    indices[dimension] = rest % shape[dimension];
    rest = rest / shape[dimension];
  }
  if (!shape.empty()) indices[0] = rest + 0;
  return indices;
}

}  // namespace smalti::internal::inline ops
