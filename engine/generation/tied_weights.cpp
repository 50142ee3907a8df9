#include "engine/generation/tied_weights.h"

#include <algorithm>

#include "codegen/backends/cpu/dot.h"
#include "codegen/templates/cpu/matmul/code_panels.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

using codegen::cpu::wordBytes;

const Tensor* bytesIn(const Value& value) {
  const auto* constant = std::get_if<Constant>(&value.definition);
  const bool isMatrix = constant && value.type == ElementType::UInt8 && value.shape.size() > 1 &&
                        constant->tensor.elements() > 0;
  return isMatrix ? &constant->tensor : nullptr;
}

/// As [panel][word of a row][row of the panel][byte].
Tensor inPanels(const Tensor& rows, int64_t width) {
  const int64_t count = rows.shape()[0], length = rows.elements() / count;
  const Exprs i = axesOf({count / width, length / wordBytes, width, wordBytes});
  const Expr offset = (i[0] * width + i[2]) * length + i[1] * wordBytes + i[3];
  return tabulate(rows.type(), i, load(0, rows.type(), {offset}), [&](int) { return rows; });
}

void readFrom(const Tensor& panels, Graph& graph, ValueId id) {
  const Shape shape(panels.shape().begin(), panels.shape().end());
  const ValueId source = graph.add({panels.type(), shape, Constant{panels}, graph[id].origins});
  const Exprs i = axesOf(graph[id].shape);
  const Expr &width = shape[2], byte = flat(Exprs(i.begin() + 1, i.end()));
  graph[id].definition =
      Map{graph.at(source, {i[0] / width, byte / wordBytes, i[0] % width, byte % wordBytes})};
}

}  // namespace

void shareTiedCodes(Graph& trunk, Graph& head, const codegen::Target& target) {
  if (target.isGpu()) return;
  const int64_t width = codegen::cpu::codePanelColumns(target);
  for (ValueId id = 0, end = head.values.size(); id < end; ++id) {
    const Tensor* rows = bytesIn(head[id]);
    if (!rows || rows->shape()[0] % width != 0 ||
        rows->elements() / rows->shape()[0] % wordBytes != 0) {
      continue;
    }
    const auto tied = std::ranges::find_if(trunk.values, [&](const Value& value) {
      const Tensor* other = bytesIn(value);
      return other && other->data() == rows->data() && other->shape()[0] == rows->shape()[0] &&
             other->elements() == rows->elements();
    });
    if (tied == trunk.values.end()) continue;
    const Tensor panels = inPanels(*rows, width);
    readFrom(panels, trunk, static_cast<ValueId>(tied - trunk.values.begin()));
    readFrom(panels, head, id);
  }
  tidy(trunk);
  tidy(head);
}

}  // namespace smalti::internal::engine
