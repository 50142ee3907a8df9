#include <algorithm>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

void preferUnsignedBytes(Graph& graph) {
  using enum ElementType;
  const auto readers = readersOf(graph);
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    const auto* map = std::get_if<Map>(&graph[id].definition);
    if (!map || graph[id].type != Int8 || map->body.op() != Op::Cast) continue;
    const Expr whole = map->body.operand(0);
    if (whole.op() != Op::Add || whole.operand(0).op() != Op::RoundEven ||
        whole.operand(1).real() != INT8_MIN || std::ranges::count(readers[id], outputPort) > 0) {
      continue;
    }
    Value moved = graph[id];
    moved.type = UInt8;
    moved.definition = Map{cast(whole.operand(0), UInt8)};
    const ValueId unsignedId = graph.add(moved);
    const auto readUnsigned = [&](const Expr& node) {
      if (node.op() != Op::Subtract || node.operand(1).integer() != INT8_MIN ||
          node.operand(0).op() != Op::Cast)
        return node;
      const Expr& read = node.operand(0).operand(0);
      if (node.type() != Int32 || !isPlainLoad(read) || read.id() != id) return node;
      return cast(graph.at(unsignedId, indicesOf(read)), Int32);
    };
    for (const ValueId reader : readers[id]) {
      forEachBody(graph[reader].definition,
                  [&](Expr& body) { body = rewrite(body, readUnsigned); });
    }
  }
}

}  // namespace smalti::internal::engine
