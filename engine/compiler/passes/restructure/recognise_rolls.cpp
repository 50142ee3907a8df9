#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// The Load that `side` of a concatenation reads through a slice, without its mask.
Expr throughSlice(const Graph& graph, const Expr& side) {
  if (side.op() != Op::Load || !is<Map>(graph[side.id()])) return {};
  const Expr element = inlineLoad(graph, graph.at(side.id(), indicesOf(side)));
  return isPlainLoad(element) ? element : Expr();
}

/// x[(i + n - c) % n], if `body` is where(i < c, x[i + n - c], x[i - c]).
Expr asRoll(const Graph& graph, const Shape& shape, const Expr& body) {
  if (body.op() != Op::Select || body.operand(0).op() != Op::Less) return {};
  const Expr& position = body.operand(0).operand(0);
  const Expr& cut = body.operand(0).operand(1);
  const Expr first = throughSlice(graph, body.operand(1));
  const Expr second = throughSlice(graph, body.operand(2));
  if (position.op() != Op::Axis || !cut.integer() || !first.defined() || !second.defined() ||
      graph[first.id()].shape != shape || !isTrue(cut < position.extent())) {
    return {};
  }
  const Expr& extent = position.extent();
  Exprs indices = axesOf(shape);
  indices[position.id()] = (position + extent - cut) % extent;
  const Expr roll = graph.at(first.id(), indices);
  const auto agrees = [&](const Expr& side, const Expr& element, const Expr& range) {
    return isTrue(substitute(side.mask(), {position}, {range})) &&
           substitute(element, {position}, {range}) == substitute(roll, {position}, {range});
  };
  const bool rolls = agrees(body.operand(1), first, axis(position.id(), cut)) &&
                     agrees(body.operand(2), second, axis(position.id(), extent - cut) + cut);
  return rolls ? roll : Expr();
}

}  // namespace

void recogniseRolls(Graph& graph) {
  for (Value& value : graph.values) {
    auto* map = std::get_if<Map>(&value.definition);
    if (!map) continue;
    if (Expr roll = asRoll(graph, value.shape, map->body); roll.defined())
      map->body = std::move(roll);
  }
}

}  // namespace smalti::internal::engine
