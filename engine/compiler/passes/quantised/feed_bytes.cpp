// An MMA unit multiplies bytes as they lie in memory, and knows of no zero point. With v the
// weights moved by d[j] into the range of an Int8,
//
//   sum((x - zero) * w)  =  sum(x * v) - zero * sum(v)[j] + d[j] * (sum(x) - zero * depth)
//
// Most models have d = 0; otherwise sum(x) is a second matmul, by a column of ones. TMA pads an
// image with zero bytes, so at its borders sum(v) is only over the taps that lie inside.

#include <algorithm>
#include <utility>

#include "engine/compiler/passes/passes.h"
#include "engine/compiler/passes/quantised/matmul_parts.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// A constant that combines the weights of each column, and the Load of it.
Expr addColumnTotals(Graph& graph, const MatmulParts& parts, Combiner combiner,
                     const Expr& weights) {
  const Shape shape = extentsOf(parts.columns);
  const Exprs inner = axesOf(extentsOf(parts.depth), static_cast<int>(shape.size()));
  const Expr term =
      substitute(weights, joined({parts.columns, parts.depth}), joined({axesOf(shape), inner}));
  const Tensor totals = compute({Int32, shape, Reduce{combiner, inner, term}}, constantsOf(graph));
  return graph.at(graph.add({Int32, shape, Constant{totals}}), asIndices(parts.columns));
}

bool holdsEverywhere(const Graph& graph, const Expr& condition, const Exprs& axes) {
  return std::ranges::all_of(
      tabulate(UInt8, axes, cast(condition, UInt8), constantsOf(graph)).as<uint8_t>(),
      std::identity());
}

/// What to take from each column's weights for them to fit an Int8; nothing if they cannot.
Expr offsetOf(Graph& graph, const MatmulParts& parts) {
  const Expr& weights = *parts.right;
  if (weights.op() == Op::Cast && weights.operand(0).type() == Int8) return zeroOf(Int32);
  const Expr low = addColumnTotals(graph, parts, Combiner::Minimum, weights);
  const Expr high = addColumnTotals(graph, parts, Combiner::Maximum, weights);
  if (holdsEverywhere(graph, (low >= INT8_MIN) & (high <= INT8_MAX), parts.columns))
    return zeroOf(Int32);
  const bool fits =
      holdsEverywhere(graph, cast(high, Int64) - cast(low, Int64) <= UINT8_MAX, parts.columns);
  return fits ? low - INT8_MIN : Expr();
}

/// The Load of the sum of the weights whose taps lie inside the image, from a table with an entry
/// for each way in which the borders can cut the filter. Nothing if those are too many.
Expr addTotalsInside(Graph& graph, const Conv& conv, const Expr& weights) {
  constexpr int64_t mostCuts = 1024;
  Shape shape;
  Exprs cuts, taps;  // For each window, the taps before the image and those after it
  for (const Window& window : conv.windows) {
    const Expr first = window.output * window.stride - window.padding;
    const Expr last = first + (window.tap.extent() - 1) * window.dilation;
    for (const Expr& outside : {-first, last + 1 - window.input.extent()}) {
      cuts.push_back(
          minimum(ceilDivide(maximum(outside, 0), window.dilation), window.tap.extent()));
      shape.push_back(std::min(cuts.back().bounds().high, *window.tap.extent().integer()) + 1);
    }
    taps.push_back(window.tap);
  }
  if (!isTrue(product(shape) > 1) || !isTrue(product(shape) <= mostCuts)) return {};
  const MatmulParts byTap{.columns = joined({taps, {conv.feature}}), .depth = {conv.groupChannel}};
  const Expr ofTap = addColumnTotals(graph, byTap, Combiner::Sum, weights);

  shape.push_back(conv.feature.extent());
  const Exprs axes = axesOf(shape), inner = axesOf(extentsOf(taps), std::ssize(shape));
  Expr inside = boolean(true);
  for (size_t n = 0; n < inner.size(); ++n)
    inside = inside & (inner[n] >= axes[2 * n]) & (inner[n] + axes[2 * n + 1] < inner[n].extent());
  const Expr term =
      where(inside, substitute(ofTap, byTap.columns, joined({inner, {axes.back()}})), 0);
  const Tensor table =
      compute({Int32, shape, Reduce{Combiner::Sum, inner, term}}, constantsOf(graph));
  return graph.at(graph.add({Int32, shape, Constant{table}}),
                  joined({cuts, asIndices({conv.feature})}));
}

/// Makes a Conv read a copy that is padded with its zero.
void padWith(Graph& graph, Conv& conv, const Expr& zero, const std::vector<std::string>& origins) {
  Shape shape = {conv.batch.extent(), conv.channel.extent()};
  bool pads = false;
  for (const Window& window : conv.windows) {
    shape.push_back((window.output.extent() - 1) * window.stride +
                    (window.tap.extent() - 1) * window.dilation + 1);
    pads |= window.padding.integer() != 0 || !isTrue(shape.back() <= window.input.extent());
  }
  if (!pads) return;
  const Exprs axes = axesOf(shape);
  Exprs from = {conv.batch, conv.channel}, to = {axes[0], axes[1]}, indices = from;
  Expr inside = boolean(true);
  for (Window& window : conv.windows) {
    const Expr position = axes[from.size()] - window.padding;
    inside = inside & (position >= 0) & (position < window.input.extent());
    indices.push_back(axis(window.input.id(), shape[from.size()]));
    from.push_back(std::exchange(window.input, indices.back()));
    to.push_back(position);
    window.padding = 0;
  }
  const ElementType type = conv.input.type();
  const bool isEpilogue =
      !is<Map>(graph[conv.input.id()]) || readsMatmul(graph, graph[conv.input.id()]);
  const Expr input =
      isEpilogue || !isPlainLoad(conv.input) ? conv.input : inlineLoad(graph, conv.input);
  const Expr element =
      guardedWhere(inside, substitute(input, from, to), substitute(cast(zero, type), from, to));
  conv.input = graph.at(graph.add({type, shape, Map{element}, origins}), indices);
}

/// The Load of the sums of a matmul's left operand, in each group of a Conv.
Expr addRowSums(Graph& graph, Value value) {
  const MatmulParts parts = *matmulPartsOf(value.definition);
  Exprs indices = asIndices(axesOf(value.shape)), single;
  for (const Expr& column : parts.columns) {
    value.shape[column.id()] = 1;
    indices[column.id()] = 0;
    single.push_back(axis(column.id(), 1));
  }
  *parts.right = integerConstant(Int8, 1);
  *parts.bias = zeroOf(Int32);
  if (auto* conv = std::get_if<Conv>(&value.definition)) {
    const int dimension = conv->feature.id();
    indices[dimension] = conv->feature / (conv->feature.extent() / conv->groups);
    conv->feature = axis(dimension, value.shape[dimension] = conv->groups);
  }
  if (auto* contract = std::get_if<Contract>(&value.definition)) contract->n = single;
  return graph.at(graph.add(value), indices);
}

void feed(Graph& graph, ValueId id) {
  Value value = graph[id];
  const std::optional<MatmulParts> parts = matmulPartsOf(value.definition);
  if (!parts || !isCentredByte(*parts->left) || !hasFixedWeights(graph, *parts)) return;
  const bool centred = parts->left->op() == Op::Subtract;
  const Expr zero = centred ? parts->left->operand(1) : zeroOf(Int32);
  if (!variesOnlyAlong(zero, parts->rows)) return;
  const Expr offset = offsetOf(graph, *parts);
  if (!offset.defined()) return;

  const Expr weights = *parts->right - offset;
  *parts->left = (centred ? parts->left->operand(0) : *parts->left).operand(0);
  *parts->right = cast(weights, Int8);
  Expr correction = zeroOf(Int32);
  auto* conv = std::get_if<Conv>(&value.definition);
  const Expr inside =
      centred && conv && offset.integer() == 0 ? addTotalsInside(graph, *conv, weights) : Expr();
  if (inside.defined()) {
    correction = correction - zero * inside;
  } else if (centred) {
    if (conv) padWith(graph, *conv, zero, value.origins);
    const Expr excess = zero * addColumnTotals(graph, *parts, Combiner::Sum, weights);
    Expr& corrected = zero.integer() ? *parts->bias : correction;
    corrected = corrected - excess;
  }
  if (offset.integer() != 0) {
    const Expr depth = cast(countOf(parts->depth), Int32);
    correction = correction + offset * (addRowSums(graph, value) - zero * depth);
  }
  if (correction.integer() == 0) {
    graph[id] = std::move(value);
    return;
  }
  const Expr sums = graph.at(graph.add(value), asIndices(axesOf(value.shape)));
  graph[id].definition = Map{sums + correction};
}

/// A matmul whose results are bytes, which wrap, must not be taken for one of the above.
void widenResults(Graph& graph, ValueId id) {
  Value value = graph[id];
  const ElementType type = std::exchange(value.type, Int32);
  forEachBody(value.definition, [](Expr& body) { body = cast(body, Int32); });
  const Expr sums = graph.at(graph.add(value), asIndices(axesOf(value.shape)));
  graph[id].definition = Map{cast(sums, type)};
}

}  // namespace

void feedBytes(Graph& graph, const Arithmetic& arithmetic) {
  if (!arithmetic.mmaUnits || !arithmetic.multipliesBytes) return;
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    if (!isMatmul(graph[id])) continue;
    if (bytesOf(graph[id].type) == 1) widenResults(graph, id);
    if (graph[id].type == Int32) feed(graph, id);
  }
}

}  // namespace smalti::internal::engine
