#include "engine/compiler/passes/quantised/matmul_parts.h"

#include <algorithm>
#include <utility>

namespace smalti::internal::engine {

bool hasFixedWeights(const Graph& graph, const MatmulParts& parts) {
  const Exprs axes = joined({parts.columns, parts.depth});
  return !parts.columns.empty() && overConstants(graph, *parts.right) && isStatic(*parts.right) &&
         variesOnlyAlong(*parts.right, axes) && std::ranges::all_of(axes, isStatic);
}

bool variesOnlyAlong(const Expr& value, const Exprs& axes) {
  return !has(substitute(value, axes, Exprs(axes.size(), 0)), Op::Axis);
}

std::optional<Scaled> asScaled(const Expr& value, const Exprs& scaleAxes,
                               const std::function<Expr(const Expr&)>& stepsOf) {
  if (const Expr steps = stepsOf(value); steps.defined()) {
    return Scaled{steps, realConstant(ElementType::Float32, 1)};
  }
  // Merged projections lie side by side.
  if (value.op() == Op::Select && variesOnlyAlong(value.operand(0), scaleAxes)) {
    const auto first = asScaled(value.operand(1), scaleAxes, stepsOf);
    const auto second = asScaled(value.operand(2), scaleAxes, stepsOf);
    if (!first || !second) return std::nullopt;
    return Scaled{where(value.operand(0), first->steps, second->steps),
                  where(value.operand(0), first->scale, second->scale)};
  }
  for (int side = 0; value.op() == Op::Multiply && side < 2; ++side) {
    const Expr& scale = value.operand(1 - side);
    if (!variesOnlyAlong(scale, scaleAxes)) continue;
    if (const auto inner = asScaled(value.operand(side), scaleAxes, stepsOf)) {
      return Scaled{inner->steps, inner->scale * scale};
    }
  }
  return std::nullopt;
}

void multiplySteps(Graph& graph, ValueId id, const Scaled& left, const Scaled& right,
                   ElementType sumType) {
  Value product = graph[id];
  product.type = sumType;
  const MatmulParts parts = *matmulPartsOf(product.definition);
  *parts.left = left.steps;
  *parts.right = right.steps;
  const Expr bias = std::exchange(*parts.bias, zeroOf(sumType));
  const Expr sums = graph.at(graph.add(product), asIndices(axesOf(product.shape)));
  graph[id].definition = Map{cast(sums, ElementType::Float32) * (left.scale * right.scale) + bias};
}

}  // namespace smalti::internal::engine
