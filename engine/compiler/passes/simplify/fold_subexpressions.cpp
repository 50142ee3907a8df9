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

bool worthTabulating(const Graph& graph, const Expr& part, const Exprs& axes) {
  if (part.type() == ElementType::Index || part.op() == Op::Load) return false;
  double loaded = 0;
  for (const Expr& load : collect(part, Op::Load)) {
    loaded += typicalSize(elementsOf(graph[load.id()]));
  }
  return loaded > 0 && typicalCount(axes) <= std::max(loaded, smallTable);
}

}  // namespace

void foldSubexpressions(Graph& graph) {
  std::unordered_map<Expr, Expr> tables;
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
      body = substitute(body, parts, loads);
    });
    graph[id].definition = std::move(definition);
  }
}

}  // namespace smalti::internal::engine
