#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

constexpr size_t mostOperands = 32;

/// Appends `part` of the Map `id` as a Map of its own, and returns the Load that replaces it. With
/// `position` defined, it covers only that axis's range [start, start + extent).
Expr outline(Graph& graph, ValueId id, const Expr& part, const Expr& position = {},
             const Expr& start = {}, const Expr& extent = {}) {
  Value value{part.type(), graph[id].shape, Map{part}, graph[id].origins};
  Exprs indices = axesOf(value.shape);
  if (position.defined()) {
    value.shape[position.id()] = extent;
    value.definition = Map{substitute(part, {position}, {axis(position.id(), extent) + start})};
    indices[position.id()] = position - start;
  }
  return graph.at(graph.add(std::move(value)), indices);
}

Expr split(Graph& graph, ValueId id, const Expr& body) {
  if (body.op() == Op::Select && body.operand(0).op() == Op::Less) {
    const Expr& position = body.operand(0).operand(0);
    const Expr& cut = body.operand(0).operand(1);
    if (position.op() == Op::Axis && !has(cut, Op::Axis) && !has(cut, Op::Load) &&
        isTrue(cut >= 0) && isTrue(cut <= position.extent())) {
      const Expr low = outline(graph, id, body.operand(1), position, 0, cut);
      const Expr high = outline(graph, id, body.operand(2), position, cut, position.extent() - cut);
      return guardedWhere(body.operand(0), low, high);
    }
  }
  Exprs operands = body.operands();
  for (Expr& operand : operands) {
    const bool storable = operand.type() != ElementType::Index;
    if (storable && operandsOf(Map{operand}).size() > 1) operand = outline(graph, id, operand);
  }
  return withOperands(body, std::move(operands));
}

}  // namespace

void splitWideMaps(Graph& graph) {
  // The halves are appended, so they are split in their turn. inlineMaps flattens the tree again,
  // as far as its limits allow.
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    if (!is<Map>(graph[id]) || operandsOf(graph[id].definition).size() <= mostOperands) continue;
    const Expr body = std::get<Map>(graph[id].definition).body;
    const Expr smaller = split(graph, id, body);
    graph[id].definition = Map{smaller};
  }
}

}  // namespace smalti::internal::engine
