// A convolution with a few features leaves most lanes of a CPU's vectors empty. If it multiplies
// each pixel by all its taps at once, it is a GEMM with taps times as many columns, after which an
// output only adds one product of each tap:
//
//   products[x, tap, feature] = sum(input[x, channel] * weight[feature, channel, tap])
//   output[x, feature]        = sum(products[x + tap, tap, feature]) + bias[feature]

#include <algorithm>
#include <cmath>

#include "codegen/templates/common/access.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// More fill over half of the widest vector.
constexpr int64_t mostFeatures = 8;

bool suits(const Graph& graph, const Conv& conv) {
  const Exprs taps = mapped(conv.windows, &Window::tap);
  const Expr &features = conv.feature.extent(), &channels = conv.channel.extent();
  // With fewer, the second sum takes longer than the GEMM saves. Over an Input, a convolution has
  // its vectors along the pixels, while the GEMM must transpose them.
  const int64_t fewestChannels = readsAnInput(graph, conv) ? 65 : 32;
  // No product may go to waste, and they must take no more memory than the input.
  const auto readsAll = [](const Window& it) {
    return it.stride == 1 && 2 * typicalSize(it.output.extent()) > typicalSize(it.input.extent());
  };
  if (conv.groups > 1 || !isTrue(features <= mostFeatures) || !isTrue(channels >= fewestChannels) ||
      !isTrue(features * countOf(taps) <= channels) ||
      !std::ranges::all_of(conv.windows, readsAll) || !hasFloatWeights(graph, conv.weight) ||
      !isStatic(conv.weight)) {
    return false;
  }
  // The padding is skipped, though its zeros times an infinity would be NaN.
  const Tensor weights =
      tabulate(Float32, collect(conv.weight, Op::Axis), conv.weight, constantsOf(graph));
  return std::ranges::all_of(weights.as<float>(), [](float it) { return std::isfinite(it); });
}

/// Over the batch, the input's pixels, and then the taps and features as one axis.
Value productsOf(Value value, const Conv& conv, const Exprs& columns) {
  const Exprs rows = joined({{conv.batch}, mapped(conv.windows, &Window::input)});
  value.shape = joined({extentsOf(rows), {countOf(columns)}});
  const Exprs axes = axesOf(value.shape), m(axes.begin(), axes.end() - 1);
  const Expr k = axis(std::ssize(axes), conv.channel.extent());
  value.definition =
      Contract{.m = m,
               .n = {axes.back()},
               .k = {k},
               .left = substitute(conv.input, joined({rows, {conv.channel}}), joined({m, {k}})),
               .right = substitute(conv.weight, joined({columns, {conv.groupChannel}}),
                                   joined({unflatten(axes.back(), extentsOf(columns)), {k}})),
               .bias = zeroOf(Float32)};
  return value;
}

}  // namespace

void sumTapsLast(Graph& graph, const Arithmetic& arithmetic) {
  if (arithmetic.mmaUnits || arithmetic.precision != Float32) return;
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    Value value = graph[id];
    if (!is<Conv>(value) || value.type != Float32) continue;
    const Conv conv = std::get<Conv>(value.definition);
    if (!suits(graph, conv)) continue;
    const Exprs windows = mapped(conv.windows, &Window::tap);
    const ValueId products = graph.add(productsOf(value, conv, joined({windows, {conv.feature}})));

    const Exprs taps = axesOf(extentsOf(windows), std::ssize(value.shape));
    Exprs at{conv.batch};
    for (size_t d = 0; d < taps.size(); ++d) {
      const Window& window = conv.windows[d];
      at.push_back(codegen::inputOf(window, window.output, taps[d]));
    }
    const Expr inside =
        isInside(std::span(at).subspan(1), extentsOf(mapped(conv.windows, &Window::input)));
    at.push_back(flat(joined({taps, {conv.feature}})));
    value.definition =
        Reduce{Combiner::Sum, taps, guardedWhere(inside, graph.at(products, at), zeroOf(Float32))};
    const Expr sum = graph.at(graph.add(value), axesOf(value.shape));
    graph[id].definition = Map{sum + conv.bias};
  }
}

}  // namespace smalti::internal::engine
