// Attention is matched on expressions, so views and the spelling of each step do not matter. With
// the Maps inlined, the left operand of the second Contract must read
//
//   exp(score - peak[query]) / total[query]
//
// where `peak` is the Maximum of `score` over the keys, `total` is the Sum of the numerator over
// the keys, and `score` is any function of one element of the first Contract.

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

/// The templates keep a row of queries and a row of results in registers.
constexpr int64_t widestHead = 256;
constexpr int longestChain = 32;
/// The usual factor is at least the inverse root of the widest head.
constexpr int largestScaleExponent = 4;

/// What is known about each value from the Maps that lead to it.
struct Lineage {
  bool fromAnchor = false;  ///< It is a Contract or a Reduce, or a Map of one
  bool fromExp = false;
  bool fromSumOfExp = false;
};

std::vector<Lineage> lineagesOf(const Graph& graph) {
  std::vector<Lineage> lineages(graph.values.size());
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    const Value& value = graph[id];
    Lineage& lineage = lineages[id];
    lineage.fromAnchor = is<Contract>(value) || is<Reduce>(value);
    if (!is<Map>(value) && !is<Reduce>(value)) continue;
    forEachBody(value.definition, [&](const Expr& body) { lineage.fromExp = has(body, Op::Exp); });
    for (const ValueId operand : operandsOf(value.definition)) {
      lineage.fromAnchor |= lineages[operand].fromAnchor;
      lineage.fromExp |= lineages[operand].fromExp;
      lineage.fromSumOfExp |= lineages[operand].fromSumOfExp;
    }
    if (is<Reduce>(value)) lineage.fromSumOfExp = lineage.fromExp;
  }
  return lineages;
}

/// Rewrites sizes by what the graph requires, so that a mask of `total` keys is as large as the
/// scores of `past + length`.
class EqualSizes {
 public:
  explicit EqualSizes(const Graph& graph) {
    for (const Requirement& requirement : graph.requirements) {
      const Expr& condition = requirement.condition;
      if (condition.op() != Op::Equal || condition.operand(0).type() != ElementType::Index)
        continue;
      const Expr difference = (*this)(condition.operand(0) - condition.operand(1));
      for (const Expr& size : collect(difference, Op::Symbol)) {
        const Expr value =
            contains(size - difference, size) ? size + difference : size - difference;
        if (contains(value, size) || !isTrue(value > 0)) continue;
        symbols_.push_back(size);
        values_.push_back(value);
        break;
      }
    }
  }

  Expr operator()(const Expr& size) const { return substitute(size, symbols_, values_); }

 private:
  Exprs symbols_;
  Exprs values_;
};

/// Rounding the probabilities to their own type is what an Attention does anyway.
Expr withoutRounding(const Expr& expr, ElementType type) {
  return expr.op() == Op::Narrow && expr.narrowType() == type ? expr.operand(0) : expr;
}

/// p, if `expr` is where(isNaN(p), 0, p).
std::optional<Expr> withoutNanGuard(const Expr& expr) {
  if (expr.op() != Op::Select) return std::nullopt;
  const Expr& kept = expr.operand(1);
  if (expr.operand(0) != equal(kept, kept) || expr.operand(2).real() != 0) return std::nullopt;
  return kept;
}

/// Numerator and denominator of a / b or a * (1 / b).
std::optional<std::pair<Expr, Expr>> asQuotient(const Expr& expr) {
  if (expr.op() == Op::Divide) return std::pair(expr.operand(0), expr.operand(1));
  if (expr.op() != Op::Multiply) return std::nullopt;
  for (const int side : {0, 1}) {
    const Expr& factor = expr.operand(side);
    if (factor.op() == Op::Divide && factor.operand(0).real() == 1) {
      return std::pair(expr.operand(1 - side), factor.operand(1));
    }
  }
  return std::nullopt;
}

class Matcher {
 public:
  Matcher(const Graph& graph, const std::vector<Lineage>& lineages, const EqualSizes& sizes,
          ValueId id)
      : graph_(graph), lineages_(lineages), sizes_(sizes), id_(id), type_(graph[id].type) {}

  /// Whether the Contract multiplies a softmax over its depth by something.
  bool matchSoftmax() {
    const auto& second = std::get<Contract>(graph_[id_].definition);
    if (second.k.size() != 1 || second.m.empty() || second.n.empty() || !isPlainLoad(second.left) ||
        !lineages_[second.left.id()].fromSumOfExp) {
      return false;
    }
    scores_ = sizes_(elementsOf(graph_[second.left.id()]));
    it_.key = second.k[0];

    Expr weight = withoutRounding(expanded(second.left), type_);
    weight = withoutRounding(takeHiddenRows(weight), type_);
    if (const auto guarded = withoutNanGuard(weight)) {
      it_.zeroUndefinedRows = true;
      weight = withoutRounding(*guarded, type_);
    }
    const auto quotient = asQuotient(weight);
    if (!quotient) return false;
    const auto& [numerator, total] = *quotient;
    if (numerator.op() != Op::Exp || numerator.operand(0).op() != Op::Subtract) return false;
    it_.score = numerator.operand(0).operand(0);
    return reducesOverKeys(total, Combiner::Sum, numerator) &&
           reducesOverKeys(numerator.operand(0).operand(1), Combiner::Maximum, it_.score);
  }

  /// Completes the Attention, or says why there is none.
  std::optional<std::string> matchProducts(const Readers& readers) {
    const auto& second = std::get<Contract>(graph_[id_].definition);
    it_.query = second.m.back();
    it_.feature = second.n.back();
    it_.values = second.right;
    it_.batch = axesOf(graph_[id_].shape);
    std::erase(it_.batch, it_.query);
    std::erase(it_.batch, it_.feature);
    if (second.bias != zeroOf(type_)) return "the second matmul has a bias";

    const Exprs loads = collect(it_.score, Op::Load);
    const auto scores =
        std::ranges::find_if(loads, [&](const Expr& load) { return takeFirstProduct(load); });
    if (scores == loads.end()) return "the scores are not a matmul of queries and keys";
    // All three operands will be rounded to one type, which must lose nothing.
    const auto hasType = [&](const Expr& operand) {
      return isPlainLoad(operand) && graph_[operand.id()].type == type_;
    };
    if (scores->type() != computeType(type_) ||
        (graph_[scores->id()].type != type_ && !(hasType(it_.queries) && hasType(it_.keys)))) {
      return "the two matmuls have different types";
    }
    for (const Expr& position : {it_.depth, it_.feature}) {
      if (position.extent().integer().value_or(widestHead + 1) > widestHead) {
        return fmt::format("a head is {} wide, and must be a constant up to {}",
                           toString(position.extent()), widestHead);
      }
    }

    // What lies between the two matmuls will no longer be computed, so nothing else may read it.
    std::set<ValueId> between{scores->id()};
    for (const ValueId id : inlined_) {
      for (const ValueId operand : operandsOf(graph_[id].definition)) {
        if (between.contains(operand)) between.insert(id);
      }
    }
    for (const ValueId id : between) {
      for (const ValueId reader : readers[id]) {
        if (reader == id_ || between.contains(reader)) continue;
        return fmt::format("{} is also used elsewhere", labelOf(graph_, id));
      }
    }
    inlined_.insert(scores->id());

    it_.product = variable(0, type_);
    scale_ = takeScale(it_.queries) * takeScale(it_.keys);
    it_.score = substitute(it_.score, {*scores}, {it_.product + bias_});
    return std::nullopt;
  }

  /// Without `scale`, the factor that the model applies to its queries and keys.
  const Attention& attention() const { return it_; }
  const Expr& scale() const { return scale_; }
  const std::set<ValueId>& inlined() const { return inlined_; }

 private:
  /// Inlines the Maps between the matmuls; masks and biases stay in memory.
  Expr expanded(Expr expr) {
    for (int step = 0; step < longestChain && isManageable(expr); ++step) {
      const Expr next = replaceLoads(expr, [&](const Expr& load) {
        const Value& source = graph_[load.id()];
        const Lineage& lineage = lineages_[load.id()];
        if (!is<Map>(source) || !lineage.fromAnchor || !isPlainLoad(load) ||
            !(lineage.fromSumOfExp || sizes_(elementsOf(source)) == scores_)) {
          return load;
        }
        inlined_.insert(load.id());
        return inlineLoad(graph_, load);
      });
      if (next == expr) break;
      expr = next;
    }
    return expr;
  }

  /// Removes a choice between `weight` and zero that is the same for all keys.
  Expr takeHiddenRows(const Expr& weight) {
    if (weight.op() != Op::Select || contains(weight.operand(0), it_.key)) return weight;
    const Expr& condition = weight.operand(0);
    for (const Expr& load : collect(condition, Op::Load)) {
      if (lineages_[load.id()].fromSumOfExp) return weight;
    }
    for (const int side : {1, 2}) {
      if (weight.operand(3 - side).real() != 0) continue;
      it_.hidden = side == 1 ? !condition : condition;
      return weight.operand(side);
    }
    return weight;
  }

  bool reducesOverKeys(const Expr& load, Combiner combiner, const Expr& element) {
    const Expr term = reducedTermOf(graph_, load, combiner, it_.key);
    if (!term.defined() || contains(load, it_.key)) return false;
    inlined_.insert(load.id());
    return element == expanded(term);
  }

  /// Takes the queries and keys from `load`, if it reads a Contract of the two.
  bool takeFirstProduct(const Expr& load) {
    const Value& source = graph_[load.id()];
    const auto* first = std::get_if<Contract>(&source.definition);
    if (!first || first->k.size() != 1 || !isPlainLoad(load) ||
        sizes_(elementsOf(source)) != scores_) {
      return false;
    }
    it_.depth = axis(it_.key.id() + 1, first->k[0].extent());
    const Exprs from = joined({axesOf(source.shape), first->k});
    const Exprs to = joined({indicesOf(load), asIndices({it_.depth})});
    it_.queries = substitute(first->left, from, to);
    it_.keys = substitute(first->right, from, to);
    bias_ = substitute(first->bias, from, to);
    const auto fits = [&] {
      return !contains(it_.queries, it_.key) && !contains(it_.keys, it_.query);
    };
    if (!fits()) std::swap(it_.queries, it_.keys);
    return fits();
  }

  /// Removes the scalar factors from an operand, and returns their product.
  Expr takeScale(Expr& operand) const {
    Expr scale = realConstant(type_, 1);
    for (int step = 0; step < longestChain; ++step) {
      if (!isPlainLoad(operand) || !is<Map>(graph_[operand.id()])) break;
      const Expr body = inlineLoad(graph_, operand);
      if (body.op() != Op::Multiply && body.op() != Op::Divide) break;
      const int side = body.op() == Op::Multiply && isPlainLoad(body.operand(1)) ? 1 : 0;
      const Expr& factor = body.operand(1 - side);
      if (!isPlainLoad(body.operand(side)) || has(factor, Op::Load) || has(factor, Op::Axis)) break;
      const Expr larger = apply(body.op(), {scale, factor});
      // A factor far from one may be what keeps the product of queries and keys in range.
      if (std::abs(std::logb(larger.real().value_or(1))) > largestScaleExponent) break;
      scale = larger;
      operand = body.operand(side);
    }
    return scale;
  }

  const Graph& graph_;
  const std::vector<Lineage>& lineages_;
  const EqualSizes& sizes_;
  ValueId id_;
  ElementType type_;
  Expr scores_;  ///< How many there are
  Expr bias_;
  Expr scale_;
  Attention it_;
  std::set<ValueId> inlined_;
};

/// A scale costs nothing in the score. But if it is under one, the model's sum of q * k may be in
/// range only by its help, so it goes to the queries; Float16s are too small for that to matter.
void applyScale(Graph& graph, ValueId id, const Expr& scale, const Arithmetic& arithmetic) {
  Attention it = std::get<Attention>(graph[id].definition);
  const ElementType type = graph[id].type;
  if (std::abs(scale.real().value_or(0)) >= 1 || type == ElementType::Float16 ||
      arithmetic.operandType(graph, graph[id]) == ElementType::Float16) {
    it.score = substitute(it.score, {it.product}, {it.product * scale});
  } else {
    const Exprs axes = axesIn({it.queries}, varying(joined({it.batch, {it.query, it.depth}})));
    const Shape shape = extentsOf(axes);
    const Map scaled{substitute(it.queries * scale, axes, axesOf(shape))};
    it.queries = graph.at(graph.add({type, shape, scaled}), axes);
  }
  graph[id].definition = std::move(it);
}

}  // namespace

void recogniseAttention(Graph& graph, const Arithmetic& arithmetic, Refusals& refusals) {
  const std::vector<Lineage> lineages = lineagesOf(graph);
  const auto readers = readersOf(graph);
  const EqualSizes sizes(graph);
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    if (!is<Contract>(graph[id])) continue;
    Matcher matcher(graph, lineages, sizes, id);
    if (!matcher.matchSoftmax()) continue;
    if (const auto reason = matcher.matchProducts(readers)) {
      refusals.push_back(fmt::format("{} is not attention: {}", labelOf(graph, id), *reason));
      continue;
    }
    graph[id].definition = matcher.attention();
    for (const ValueId part : matcher.inlined()) addOrigins(graph[id], graph[part].origins);
    applyScale(graph, id, matcher.scale(), arithmetic);
  }
}

}  // namespace smalti::internal::engine
