#include "codegen/templates/cpu/conv/padding.h"

#include <algorithm>
#include <cmath>

#include "codegen/templates/common/traversal.h"

namespace smalti::internal::codegen::cpu {

double tapsInside(std::span<const Window> windows, const SymbolValues& sizes) {
  double share = 1;
  for (const Window& window : windows) {
    const double size = sizeOf({window.input}, sizes);
    // Of a window on either side of its middle.
    const double reach = std::min(boundsWithin(window.padding, sizes).high,
                                  sizeOf({window.tap}, sizes) / 2 * window.dilation);
    share *= reach < size ? 1 - std::max(reach, 0.0) / (2 * size) : size / (2 * reach);
  }
  return share;
}

Exprs marginsFor(Builder& b, const Problem& problem, int weights, const Expr& first,
                 const Expr& count) {
  const ElementType type = problem.stage.result.type();
  // Eight sums hide the latency of an addition.
  const Expr lane = b.arange(8 * lanesOf(problem.target, type));
  const Expr sums = b.tile({lane}, zeroOf(type));
  sweep(b, count, lane, [&](const Expr& weight, const Expr& exists) {
    b.assign(sums, sums + b.load(weights, first + weight, exists));
  });
  const Expr total = b.reduce(Combiner::Sum, sums, {lane});
  const Expr finite = b.keep(apply(Op::Abs, {total}) < realConstant(type, INFINITY));
  return mapped(std::get<Conv>(problem.stage.anchor).windows, [&](const Window& window) {
    const Expr after = spanOf(window, window.output.extent()) - window.padding;
    return where(finite, 0, maximum(maximum(window.padding, after), 0));
  });
}

Share tapsWithin(const Window& window, const Expr& margin, const Expr& low, const Expr& high) {
  const auto tapsBelow = [&](const Expr& limit, const Expr& output) {
    const Expr distance = maximum(limit - inputOf(window, output, 0), 0);
    return minimum(ceilDivide(distance, window.dilation), window.tap.extent());
  };
  const Expr first = tapsBelow(-margin, low);
  return {first, maximum(tapsBelow(window.input.extent() + margin, high) - first, 0)};
}

}  // namespace smalti::internal::codegen::cpu
