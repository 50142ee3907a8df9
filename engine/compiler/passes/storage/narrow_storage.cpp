#include <algorithm>
#include <cmath>
#include <optional>
#include <unordered_set>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

/// Finds the values that may hold numbers too large for the narrow type by design: masks, and
/// whatever they are added to.
class HugeValues {
 public:
  HugeValues(const Graph& graph, double limit)
      : graph_(graph), limit_(limit), huge_(graph.values.size()) {
    for (ValueId id = 0; id < graph.values.size(); ++id) {
      if (const auto* map = std::get_if<Map>(&graph[id].definition)) huge_[id] = isHuge(map->body);
      if (const auto* it = std::get_if<Contract>(&graph[id].definition))
        huge_[id] = isHuge(it->bias);
    }
  }

  bool contains(ValueId id) {
    if (!huge_[id]) {
      const auto* constant = std::get_if<Constant>(&graph_[id].definition);
      const auto isOver = [&](float element) { return std::abs(element) > limit_; };
      huge_[id] = constant && constant->tensor.type() == ElementType::Float32 &&
                  std::ranges::any_of(constant->tensor.as<float>(), isOver);
    }
    return *huge_[id];
  }

 private:
  bool isHuge(const Expr& body) {
    std::unordered_set<Expr> huge;
    forEachNode(body, [&](const Expr& node) {
      const Exprs& operands = node.operands();
      const size_t count = std::ranges::count_if(
          operands, [&](const Expr& operand) { return huge.contains(operand); });
      bool result = false;
      switch (node.op()) {
        case Op::Constant: result = std::abs(node.real().value_or(0)) > limit_; break;
        case Op::Load: result = contains(node.id()); break;
        // Clipping to a huge limit changes nothing.
        case Op::Minimum:
        case Op::Maximum: result = count == operands.size(); break;
        case Op::Divide: result = huge.contains(operands[0]); break;
        default: result = count > 0 && isFloat(node.type()) && node.op() < Op::Sqrt;
      }
      if (result) huge.insert(node);
    });
    return huge.contains(body);
  }

  const Graph& graph_;
  double limit_;
  std::vector<std::optional<bool>> huge_;
};

/// The values that a softmax exponentiates, and the Maps that lead to them. A mask that the caller
/// supplies is known only by this.
std::vector<bool> findScores(const Graph& graph) {
  std::vector<bool> scores(graph.values.size());
  for (ValueId id = graph.values.size(); id-- > 0;) {
    const Value& value = graph[id];
    if (isMatmul(value)) continue;
    forEachBody(value.definition, [&](const Expr& body) {
      Exprs roots = scores[id] && is<Map>(value) ? Exprs{body} : collect(body, Op::Exp);
      for (const Expr& root : roots) {
        const Exprs loads = collect(root, Op::Load);
        const auto isPeak = [&](const Expr& load) {
          const auto* reduce = std::get_if<Reduce>(&graph[load.id()].definition);
          return reduce && reduce->combiner == Combiner::Maximum;
        };
        if (!scores[id] && std::ranges::none_of(loads, isPeak)) continue;
        for (const Expr& load : loads) scores[load.id()] = true;
      }
    });
  }
  return scores;
}

/// The integer sums of matmuls, and the Maps of them that no scale has yet made small.
std::vector<bool> findUnscaledSums(const Graph& graph) {
  std::vector<bool> unscaled(graph.values.size());
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    unscaled[id] = isMatmul(graph[id]) && isInteger(graph[id].type);
    const auto* map = std::get_if<Map>(&graph[id].definition);
    if (!map || bytesOf(graph[id].type) == 1) continue;
    bool reads = false, scales = false;
    forEachNode(map->body, [&](const Expr& node) {
      const Op op = node.op();
      reads |= op == Op::Load && unscaled[node.id()];
      scales |=
          isFloat(node.type()) && (op == Op::Multiply || op == Op::MultiplyAdd || op == Op::Divide);
    });
    unscaled[id] = reads && !scales;
  }
  return unscaled;
}

/// Whether a Reduce returns one of the elements that it loads, as max pooling does. Any other is a
/// statistic.
bool picksAnElement(const Reduce& reduce) {
  if (reduce.combiner != Combiner::Minimum && reduce.combiner != Combiner::Maximum) return false;
  return !anyNode(reduce.body, [](const Expr& node) {
    const Op op = node.op();
    return isFloat(node.type()) && op != Op::Load && op != Op::Constant && op != Op::Select &&
           op != Op::Minimum && op != Op::Maximum;
  });
}

bool isAmong(const Value& value, const std::set<std::string>& nodes) {
  return std::ranges::any_of(value.origins, [&](const auto& node) { return nodes.contains(node); });
}

}  // namespace

ElementType Arithmetic::operandType(const Graph& graph, const Value& matmul) const {
  const bool spared = matmul.numerics.wide || isAmong(matmul, wide.whole);
  if (spared) return computeType(matmul.type);
  const auto* it = std::get_if<Contract>(&matmul.definition);
  if (it && operandType(matmul.type) == ElementType::Float32 && it->left.op() == Op::Load &&
      it->right.op() == Op::Load) {
    const ElementType stored = graph[it->left.id()].type;
    if (isFloat(stored) && stored == graph[it->right.id()].type) return operandType(stored);
  }
  return operandType(matmul.type);
}

void spareHugeWeights(Graph& graph, const Arithmetic& arithmetic) {
  if (arithmetic.operandType(ElementType::Float32) != ElementType::Float16) return;
  parallelFor(graph.values.size(), [&](size_t id) {
    Value& value = graph[id];
    if (value.type != ElementType::Float32) return;
    for (const Expr& factor : factorsOf(value.definition)) {
      if (overConstants(graph, factor) && isStatic(factor))
        value.numerics.wide |= largestMagnitudeOf(graph, factor) > largestOf(ElementType::Float16);
    }
  });
}

void narrowStorage(Graph& graph, const Arithmetic& arithmetic) {
  const ElementType narrow = arithmetic.operandType(ElementType::Float32);
  if (narrow == ElementType::Float32) return;
  HugeValues huge(graph, largestOf(narrow));
  std::vector<bool> kept = findScores(graph);
  for (const Port& port : graph.outputs) kept[port.value] = true;
  const std::vector<bool> unscaled = findUnscaledSums(graph);

  std::vector<bool> downstream(graph.values.size());
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    Value& value = graph[id];
    const auto* reduce = std::get_if<Reduce>(&value.definition);
    const bool isFloat32 = value.type == ElementType::Float32;
    const bool isQuantised =
        value.type == ElementType::Int8 || value.type == ElementType::UInt8 || byteOperandOf(value);
    if (!(isFloat32 || isQuantised) || (reduce && !picksAnElement(*reduce))) continue;
    downstream[id] = isMatmul(value) && !value.numerics.wide;
    if (isOpaque(value) || isQuantised || unscaled[id] || value.numerics.exact ||
        value.numerics.wide || value.numerics.partial)
      kept[id] = true;
    if (isAmong(value, arithmetic.wide.results) || isAmong(value, arithmetic.wide.whole))
      kept[id] = true;
    for (const ValueId operand : operandsOf(value.definition)) {
      if (downstream[operand]) downstream[id] = true;
      if (reduce && graph[operand].type != narrow) kept[id] = true;
    }
    if (!downstream[id] || kept[id] || huge.contains(id)) continue;
    value.type = narrow;
    value.numerics.narrowed = true;
  }
}

}  // namespace smalti::internal::engine
