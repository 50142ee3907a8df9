// Matmuls, all as Einstein sums: each dimension has a label, and equal labels move
// together.

#include <cctype>
#include <map>
#include <utility>

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

/// Letters label themselves. Dimensions that broadcast are labelled -1, -2, ... from the right.
using Labels = std::vector<int>;
using Extents = std::map<int, Expr>;

struct Factor {
  Array array;
  Labels labels;
};

bool has(const Labels& labels, int label) {
  return std::count(labels.begin(), labels.end(), label) > 0;
}

Labels withBroadcast(int count, const Labels& rest) {
  Labels labels;
  for (int label = -count; label < 0; ++label) labels.push_back(label);
  labels.insert(labels.end(), rest.begin(), rest.end());
  return labels;
}

Extents labelExtents(const std::vector<Factor>& factors, bool lettersBroadcast) {
  const auto complaint = [&] {
    const auto shapeOf = [](const Factor& factor) { return toString(factor.array.shape); };
    return "cannot multiply " + listed(factors, " by ", shapeOf);
  };
  Extents extents;
  for (const auto& [array, labels] : factors) {
    for (size_t k = 0; k < labels.size(); ++k) {
      const Expr& size = array.shape[k];
      Expr& extent = extents.emplace(labels[k], size).first->second;
      if ((labels[k] < 0 || lettersBroadcast) && (size == 1 || extent == 1)) {
        extent = extent * size;
      } else {
        extent = sameSize(*array.builder, extent, size, complaint);
      }
    }
  }
  return extents;
}

/// The axes of one matmul: the result's labels first, then those that are summed over.
struct Space {
  Exprs outer, inner;
  std::map<int, Expr> axisOf;

  Space(const std::vector<Factor>& factors, const Labels& result, const Extents& extents) {
    const auto number = [&](int label, Exprs& axes) {
      if (axisOf.contains(label)) return;
      axes.push_back(axis(static_cast<int>(axisOf.size()), extents.at(label)));
      axisOf.emplace(label, axes.back());
    };
    for (int label : result) number(label, outer);
    for (const Factor& factor : factors) {
      for (int label : factor.labels) number(label, inner);
    }
  }

  Expr element(const Factor& factor) const {
    const Exprs indices = mapped(factor.labels, [&](int label) { return axisOf.at(label); });
    return broadcastAt(factor.array, indices);
  }

  bool varies(const Factor& factor, int label) const {
    for (size_t k = 0; k < factor.labels.size(); ++k) {
      if (factor.labels[k] == label &&
          (factor.array.shape[k] != 1 || axisOf.at(label).extent() == 1))
        return true;
    }
    return false;
  }
};

/// `bias`, if present, broadcasts to the result and varies with the right factor alone.
Array contract(const Factor& left, const Factor& right, const Labels& result,
               const Extents& extents, ElementType type, const Array& bias = {}) {
  const Space space({left, right}, result, extents);
  Contract product{.k = space.inner,
                   .left = cast(space.element(left), computeType(type)),
                   .right = cast(space.element(right), computeType(type)),
                   .bias = bias ? broadcastAt(bias, space.outer) : integerConstant(type, 0)};
  for (int label : result) {
    Exprs& role = !space.varies(right, label) ? product.m
                  : space.varies(left, label) ? product.batch
                                              : product.n;
    role.push_back(space.axisOf.at(label));
  }
  GraphBuilder& builder = *left.array.builder;
  const Shape shape = extentsOf(space.outer);
  if (countOf(space.inner) == 0) return builder.add(type, shape, Map{product.bias});
  if (space.inner.empty())
    return builder.add(type, shape, Map{product.left * product.right + product.bias});
  return builder.add(type, shape, product);
}

/// Transposes, takes diagonals and sums, so that `result` remains.
Factor rearranged(const Factor& factor, const Labels& result, ElementType type) {
  if (factor.labels == result && factor.array.type == type) return factor;
  const Space space({factor}, result, labelExtents({factor}, false));
  const Shape shape = extentsOf(space.outer);
  const Expr element = space.element(factor);
  GraphBuilder& builder = *factor.array.builder;
  if (space.inner.empty())
    return {builder.map(type, shape, [&](const Exprs&) -> const Expr& { return element; }), result};
  return {builder.reduce(type, shape, Combiner::Sum, extentsOf(space.inner),
                         [&](const Exprs&, const Exprs&) -> const Expr& { return element; }),
          result};
}

/// `dots` is the number of dimensions that an ellipsis stands for.
Labels parseTerm(std::string_view term, int dots) {
  Labels labels;
  bool seenEllipsis = false;
  for (size_t k = 0; k < term.size(); ++k) {
    if (term.substr(k).starts_with("...") && !std::exchange(seenEllipsis, true)) {
      for (int label : withBroadcast(dots, {})) labels.push_back(label);
      k += 2;
    } else if (std::isalpha(static_cast<unsigned char>(term[k]))) {
      labels.push_back(term[k]);
    } else {
      invalidInput("\"{}\" is not a term of an equation", term);
    }
  }
  return labels;
}

std::vector<Factor> parseFactors(std::string_view terms, const Arrays& operands) {
  if (std::count(terms.begin(), terms.end(), ',') + 1 != operands.size()) {
    invalidInput("\"{}\" does not have {} terms", terms, operands.size());
  }
  std::vector<Factor> factors;
  for (const Array& operand : operands) {
    const std::string_view term = terms.substr(0, terms.find(','));
    terms.remove_prefix(std::min(term.size() + 1, terms.size()));
    factors.push_back(
        {operand, parseTerm(term, operand.rank() - static_cast<int>(parseTerm(term, 0).size()))});
    if (factors.back().labels.size() != operand.rank())
      invalidInput("term \"{}\" does not fit {}", term, toString(operand.shape));
  }
  return factors;
}

Labels parseResult(const std::optional<std::string>& term, const std::vector<Factor>& factors) {
  std::map<int, int> uses;
  for (const Factor& factor : factors) {
    for (int label : factor.labels) ++uses[label];
  }
  Labels labels;
  if (!term) {
    for (const auto& [label, count] : uses) {
      if (label < 0 || count == 1) labels.push_back(label);
    }
    return labels;
  }
  labels = parseTerm(*term, uses.empty() ? 0 : -uses.begin()->first);
  for (int label : labels) {
    if (!uses.erase(label))
      invalidInput("the result \"{}\" repeats a label or has a new one", *term);
  }
  return labels;
}

}  // namespace

Array matmul(const Array& left, const Array& right, std::optional<ElementType> type) {
  checkRank(left, "the left operand", 1);
  checkRank(right, "the right operand", 1);
  const Factor first{left,
                     left.rank() == 1 ? Labels{'k'} : withBroadcast(left.rank() - 2, {'m', 'k'})};
  const Factor second{
      right, right.rank() == 1 ? Labels{'k'} : withBroadcast(right.rank() - 2, {'k', 'n'})};
  Labels result = withBroadcast(std::max(left.rank(), right.rank()) - 2, {});
  if (left.rank() > 1) result.push_back('m');
  if (right.rank() > 1) result.push_back('n');
  return contract(first, second, result, labelExtents({first, second}, false),
                  type.value_or(left.type));
}

Array gemm(const Array& left, const Array& right, const Array& addend, double alpha, double beta,
           bool transposeLeft, bool transposeRight) {
  checkRank(left, "A", 2, 2);
  checkRank(right, "B", 2, 2);
  const Factor first{left, transposeLeft ? Labels{'k', 'm'} : Labels{'m', 'k'}};
  const Factor second{right, transposeRight ? Labels{'n', 'k'} : Labels{'k', 'n'}};
  const Extents extents = labelExtents({first, second}, false);
  const bool adds = addend && beta != 0;
  if (addend) requireBroadcast(addend, "C", {extents.at('m'), extents.at('n')});
  if (alpha == 1 && (!adds || (beta == 1 && (addend.rank() < 2 || addend.shape[0] == 1)))) {
    return contract(first, second, {'m', 'n'}, extents, left.type, adds ? addend : Array{});
  }
  const Array sums = contract(first, second, {'m', 'n'}, extents, computeType(left.type));
  const bool staysExact = isFloat(left.type) || (alpha == 1 && beta == 1);
  const auto times = [&](const Expr& x, double factor) {
    const Expr wide = staysExact ? x : cast(x, ElementType::Float64);
    return factor == 1 ? wide : wide * factor;
  };
  return left.builder->map(left.type, sums.shape, [&](const Exprs& i) {
    return adds ? times(sums(i), alpha) + times(broadcastAt(addend, i), beta)
                : times(sums(i), alpha);
  });
}

// Gaussian elimination with partial pivoting, a column at a time.
Array determinant(const Array& input) {
  constexpr int64_t sizeLimit = 64;
  GraphBuilder& builder = *input.builder;
  checkRank(input, "input", 2);
  const Shape batch = part(input.shape, 0, input.rank() - 2);
  const int64_t size = input.shape.back().integer().value_or(sizeLimit + 1);
  if (size > sizeLimit)
    unsupported("the matrices of {} need a constant size of at most {}", toString(input.shape),
                sizeLimit);
  requireShape(input, "input", join(batch, {size, size}));
  const ElementType wide = computeType(input.type);
  Array rest = input, total = builder.map(wide, batch, [](const Exprs&) { return Expr(1); });
  for (int64_t left = size; left > 0; --left) {
    const Array sizes = builder.map(wide, join(batch, {left}), [&](const Exprs& i) {
      return apply(Op::Abs, {rest(join(i, {0}))});
    });
    const Array pivots = argExtreme(sizes, Combiner::Maximum, -1, false, false);
    const auto pivotRow = [&](const Exprs& b) {
      return clamp(cast(pivots(b), ElementType::Index), 0, left - 1);
    };
    const auto pivot = [&](const Exprs& b) { return rest(join(b, {pivotRow(b), 0})); };
    total = builder.map(wide, batch, [&](const Exprs& b) {
      return total(b) * where(pivotRow(b) < 1, pivot(b), -pivot(b));
    });
    rest = builder.map(wide, join(batch, {left - 1, left - 1}), [&](const Exprs& i) {
      const Exprs b = part(i, 0, batch.size());
      const Expr below = i[batch.size()] + 1, row = where(equal(below, pivotRow(b)), 0, below),
                 column = i.back() + 1;
      const Expr factor = where(equal(pivot(b), 0.0), 0.0, rest(join(b, {row, 0})) / pivot(b));
      return rest(join(b, {row, column})) - factor * rest(join(b, {pivotRow(b), column}));
    });
  }
  return convert(total, input.type);
}

Array einsum(std::string equation, const Arrays& operands) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::vector<Factor> factors =
      parseFactors(std::string_view(equation).substr(0, arrow), operands);
  const Labels result = parseResult(
      arrow == std::string::npos ? std::nullopt : std::optional(equation.substr(arrow + 2)),
      factors);
  const ElementType type = operands.front().type;
  labelExtents(factors, true);

  // From left to right, summing over each label as soon as nothing later needs it.
  Factor total = factors.front();
  for (size_t next = 1; next < factors.size(); ++next) {
    const auto stillNeeded = [&](const std::vector<Factor>& own, const Labels& partner) {
      Labels needed;
      for (const Factor& factor : own) {
        for (int label : factor.labels) {
          const auto usesLabel = [&](const Factor& later) { return has(later.labels, label); };
          const bool isUsed = has(result, label) || has(partner, label) ||
                              std::any_of(factors.begin() + next + 1, factors.end(), usesLabel);
          if (isUsed && !has(needed, label)) needed.push_back(label);
        }
      }
      return needed;
    };
    const Factor& other = factors[next];
    const Factor left = rearranged(total, stillNeeded({total}, other.labels), total.array.type);
    const Factor right = rearranged(other, stillNeeded({other}, total.labels), type);
    const Labels labels = next + 1 == factors.size() ? result : stillNeeded({left, right}, {});
    total = {contract(left, right, labels, labelExtents({left, right}, true), type), labels};
  }
  return rearranged(total, result, type).array;
}

}  // namespace smalti::internal::inline ops
