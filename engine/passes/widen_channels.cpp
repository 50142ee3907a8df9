// A 7x7 filter of stride 2 over an RGB image has pixels of 6 bytes, which no copy engine can fetch
// and which would leave the matrix unit nearly empty. Three steps make it a 4x1 filter of stride 1
// over 64 channels:
//
//   each 2x2 cell of the padded image becomes one pixel     4x4 over 12 channels
//   a zero channel is added to each of the cell's pixels    4x4 over 16 channels
//   four pixels of a line are read as one, overlapping      4x1 over 64 channels
//
// The first two are a copy of the image; the third is only a view of that copy.

#include <algorithm>
#include <numeric>

#include "engine/passes/passes.h"
#include "engine/passes/queries.h"

namespace smalti::engine {
namespace {

int64_t alignedChannelsOf(ElementType type) { return 16 / bytesOf(type); }

bool needsWidening(const Conv& conv, ElementType type) {
  const auto simple = [](const Window& window) {
    const auto taps = window.tap.extent().integer();
    return taps && window.dilation == 1 && window.stride <= *taps;
  };
  return conv.groups == 1 && !conv.windows.empty() &&
         conv.channel.extent().integer().value_or(0) % alignedChannelsOf(type) != 0 &&
         std::all_of(conv.windows.begin(), conv.windows.end(), simple);
}

/// `body` with each axis at its position, and zero where one is out of range.
Expr paddedAt(const Expr& body, const Exprs& axes, const Exprs& positions) {
  Expr inside = boolean(true);
  for (size_t index = 0; index < axes.size(); ++index) {
    inside = inside & (positions[index] >= 0) & (positions[index] < axes[index].extent());
  }
  return guardedWhere(inside, substitute(body, axes, positions), zeroOf(body.type()));
}

Conv widen(Graph& graph, const Conv& conv, const Value& value, ElementType type) {
  const size_t rank = conv.windows.size();
  Shape cell;
  Shape taps;
  Shape shape = {conv.batch.extent()};
  for (const Window& window : conv.windows) {
    cell.emplace_back(window.stride);
    taps.push_back(ceilDivide(window.tap.extent(), window.stride));
    shape.push_back(window.output.extent() + taps.back() - 1);
  }
  const int64_t aligned = alignedChannelsOf(type);
  const int64_t unit = aligned / std::gcd(aligned, *product(cell).integer());
  cell.push_back(ceilDivide(conv.channel.extent(), unit) * unit);
  const Expr pixel = product(cell);
  shape.back() = shape.back() * pixel;

  // Along a line, a position names a cell, a pixel in it and a channel.
  const auto positionsAt = [&](Exprs cells, const Expr& alongLine) {
    cells.back() = alongLine / pixel;
    Exprs positions = unflatten(alongLine % pixel, cell);
    for (size_t index = 0; index < rank; ++index) {
      positions[index] = positions[index] + cells[index] * cell[index];
    }
    return positions;
  };

  const Exprs copyAxes = axesOf(shape);
  Exprs inputAxes, tapAxes;
  Exprs source = positionsAt({copyAxes.begin() + 1, copyAxes.end()}, copyAxes.back());
  for (size_t index = 0; index < rank; ++index) {
    inputAxes.push_back(conv.windows[index].input);
    tapAxes.push_back(conv.windows[index].tap);
    source[index] = source[index] - conv.windows[index].padding;
  }
  // An image that has only been quantised or padded is copied once, not twice.
  Expr input = conv.input;
  while (bytesOf(type) == 1 && isPlainLoad(input) && is<Map>(graph[input.id()]) &&
         !readsProduct(graph, graph[input.id()])) {
    input = inlineLoad(graph, input);
  }
  const Expr element = paddedAt(input, joined({inputAxes, {conv.channel}}), source);
  const ValueId copy = graph.add({type, shape, Map{element}, value.origins});

  Conv wide = conv;
  wide.channel = axis(conv.channel.id(), taps.back() * pixel);
  wide.groupChannel = axis(conv.groupChannel.id(), taps.back() * pixel);
  Exprs indices = {conv.batch};
  Exprs wideTaps;
  for (size_t index = 0; index < rank; ++index) {
    Window& window = wide.windows[index];
    const bool last = index + 1 == rank;
    window = {window.output,
              axis(window.input.id(), last ? window.output.extent() : shape[index + 1]),
              axis(window.tap.id(), last ? 1 : taps[index]),
              1,
              1,
              0};
    indices.push_back(last ? window.input * pixel + wide.channel : window.input);
    wideTaps.push_back(window.tap);
  }
  wide.input = graph.at(copy, indices);
  wide.weight = paddedAt(conv.weight, joined({tapAxes, {conv.groupChannel}}),
                         positionsAt(wideTaps, wide.groupChannel));
  return wide;
}

}  // namespace

void widenChannels(Graph& graph, const Arithmetic& arithmetic) {
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    const Value value = graph[id];
    const auto* conv = std::get_if<Conv>(&value.definition);
    const ElementType type = byteOperandOf(value).value_or(arithmetic.operandType(value));
    if (!conv || type == computeType(value.type) || !needsWidening(*conv, type)) continue;
    Conv wide = widen(graph, *conv, value, type);
    graph[id].definition = std::move(wide);
  }
}

}  // namespace smalti::engine
