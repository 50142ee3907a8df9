#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

/// A table may have this many elements even if the constants that it replaces have fewer.
constexpr double smallTable = 4096;

/// The largest subexpressions of `body` that depend on constants and static axes alone.
Exprs constantPartsOf(const Graph& graph, const Expr& body) {
  std::unordered_set<Expr> constant;
  Exprs parts;
  forEachNode(body, [&](const Expr& node) {
    const Op op = node.op();
    const auto isConstant = [&](const Expr& operand) { return constant.contains(operand); };
    if (op == Op::Axis) {
      if (isStatic(node)) constant.insert(node);
    } else if (op != Op::Symbol && op != Op::Variable &&
               (op != Op::Load || is<Constant>(graph[node.id()])) &&
               std::ranges::all_of(node.operands(), isConstant)) {
      constant.insert(node);
    } else {
      std::ranges::copy_if(node.operands(), std::back_inserter(parts), isConstant);
    }
  });
  return constant.contains(body) ? Exprs{body} : parts;
}

double elementsLoadedBy(const Graph& graph, const Expr& part) {
  double loaded = 0;
  for (const Expr& load : collect(part, Op::Load)) {
    loaded += typicalSize(elementsOf(graph[load.id()]));
  }
  return loaded;
}

bool worthTabulating(const Graph& graph, const Expr& part, const Exprs& axes) {
  if (part.type() == ElementType::Index || part.op() == Op::Load) return false;
  const double loaded = elementsLoadedBy(graph, part);
  return loaded > 0 && typicalCount(axes) <= std::max(loaded, smallTable);
}

/// For an Index that comes from many constants, as a relative position's does: the same from one
/// table of 16 bits, with no check of its range. Any other node is left as it is.
Expr fromNarrowTable(Graph& graph, const Expr& node) {
  const bool isChecked = node.op() == Op::CheckedIndex;
  if (!isChecked && (node.op() != Op::Cast || node.type() != ElementType::Index)) return node;
  const Expr& indices = node.operand(0);
  Exprs axes = collect(indices, Op::Axis);
  std::ranges::sort(axes, {}, &Expr::id);
  if (!isInteger(indices.type()) || bytesOf(indices.type()) <= 2 ||
      has(indices, Op::CheckedIndex) || constantPartsOf(graph, indices) != Exprs{indices} ||
      typicalCount(axes) <= smallTable || typicalCount(axes) > elementsLoadedBy(graph, indices)) {
    return node;
  }
  const auto tableOf = [&](ElementType type) {
    return tabulate(type, axes, cast(indices, type), constantsOf(graph));
  };
  const Tensor wide = tableOf(ElementType::Int64);
  const auto [least, most] = std::ranges::minmax(wide.as<int64_t>());
  if (least < 0 || most > INT16_MAX || (isChecked && !isTrue(most < node.operand(1)))) return node;
  const ValueId table =
      graph.add({ElementType::Int16, extentsOf(axes), Constant{tableOf(ElementType::Int16)}});
  return minimum(maximum(cast(graph.at(table, axes), ElementType::Index), 0), most);
}

}  // namespace

void foldSubexpressions(Graph& graph) {
  std::unordered_map<Expr, Expr> tables, indices;
  const auto tableFor = [&](const Expr& part) {
    Exprs axes = collect(part, Op::Axis);
    std::ranges::sort(axes, {}, &Expr::id);
    if (!worthTabulating(graph, part, axes)) return part;
    Expr& table = tables[part];
    if (!table.defined()) {
      const Tensor tensor = tabulate(part.type(), axes, part, constantsOf(graph));
      table = graph.at(graph.add({part.type(), extentsOf(axes), Constant{tensor}}), axes);
    }
    return table;
  };

  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    Definition definition = graph[id].definition;
    const std::optional<MatmulParts> matmul = matmulPartsOf(definition);
    forEachBody(definition, [&](Expr& body) {
      // A template computes its weights once anyway, when it packs them.
      if (matmul && &body == matmul->right) return;
      Exprs parts;
      Exprs loads;
      for (const Expr& part : constantPartsOf(graph, body)) {
        const Expr table = tableFor(part);
        if (table == part) continue;
        parts.push_back(part);
        loads.push_back(table);
      }
      body = rewrite(substitute(body, parts, loads), [&](const Expr& node) {
        if (node.type() != ElementType::Index) return node;
        Expr& index = indices[node];
        if (!index.defined()) index = fromNarrowTable(graph, node);
        return index;
      });
    });
    graph[id].definition = std::move(definition);
  }
}

}  // namespace smalti::internal::engine
