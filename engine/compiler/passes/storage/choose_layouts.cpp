#include <algorithm>

#include "engine/compiler/passes/analysis/memory_order.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// The order in which a value's own kernel would rather store it.
Exprs naturalOrder(const Graph& graph, const Value& value) {
  if (const auto* it = std::get_if<Contract>(&value.definition)) {
    return joined({it->batch, it->m, it->n});
  }
  if (const auto* it = std::get_if<Attention>(&value.definition)) {
    return joined({it->batch, {it->query, it->feature}});
  }
  Exprs axes = axesOf(value.shape);
  if (is<Conv>(value)) {
    std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
    return axes;
  }
  forEachBody(value.definition, [&](const Expr& body) {
    const Expr load = largestLoad(graph, body);
    if (load.defined()) axes = inMemoryOrder(axes, graph[load.id()], indicesOf(load));
  });
  return axes;
}

}  // namespace

void isolateOutputs(Graph& graph) {
  std::vector<bool> taken(graph.values.size());
  const Readers readers = readersOf(graph);
  for (Port& port : graph.outputs) {
    const Value& source = graph[port.value];
    // No pass changes how such a value is stored, and its copy would cost a kernel.
    if (!takesEpilogue(source) && !taken[port.value]) {
      taken[port.value] = true;
      continue;
    }
    const bool empty = elementsOf(source).integer() == 0;
    const std::string origin = "output \"" + port.name + "\"";
    // Nothing else wants another layout or type, and a copy of a concatenation may cost a kernel.
    if (is<Map>(source) && !empty && readers[port.value].size() == 1 && !taken[port.value]) {
      taken[port.value] = true;
      addOrigins(graph[port.value], {origin});
      continue;
    }
    const Expr body = empty ? zeroOf(source.type) : graph.at(port.value, axesOf(source.shape));
    port.value = graph.add({source.type, source.shape, Map{body}, {origin}});
  }
}

void chooseLayouts(Graph& graph) {
  std::vector<bool> settled(graph.values.size());
  // Partial sums are laid out for the kernel that adds them up.
  for (ValueId id = 0; id < graph.values.size(); ++id)
    settled[id] = isOpaque(graph[id]) || graph[id].numerics.partial;
  for (const Port& port : graph.inputs) settled[port.value] = true;
  for (const Port& port : graph.outputs) settled[port.value] = true;

  // The first matmul that reads a value decides its layout, unless it is a Contract or a Conv,
  // whose columns must be innermost.
  for (Value& value : graph.values) {
    for (const Operand& operand : streamedOperandsOf(graph, value.definition)) {
      const Expr& load = *operand.body;
      if (operand.transposable || !isPlainLoad(load) || settled[load.id()]) continue;
      Value& source = graph[load.id()];
      if (is<Contract>(source) || is<Conv>(source)) continue;
      source.layout = layoutFollowing(operand.axes(), indicesOf(load));
      settled[load.id()] = true;
    }
  }

  for (ValueId id = 0; id < graph.values.size(); ++id) {
    Value& value = graph[id];
    if (!settled[id] && !is<Constant>(value)) {
      const Exprs order = naturalOrder(graph, value);
      value.layout.resize(order.size());
      std::ranges::transform(order, value.layout.begin(), &Expr::id);
    }
    if (std::ranges::is_sorted(value.layout)) value.layout.clear();
  }
}

}  // namespace smalti::internal::engine
