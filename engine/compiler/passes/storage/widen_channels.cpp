// A 7x7 filter of stride 2 over an RGB image has pixels of 6 bytes, which TMA cannot fetch and
// which would leave the tensor cores nearly empty. Three steps make it a 1x1 filter over 168
// channels:
//
//   each pixel takes in the 7 lines that an output line reads     1x7 over 21 channels
//   zero channels are added                                       1x7 over 24 channels
//   seven pixels of a line are read as one, overlapping           1x1 over 168 channels
//
// The first two are a copy of the image; the third is only a view of that copy. No weight of zero
// is added over a real element, where it would spread a NaN to outputs that never read it.

#include <algorithm>
#include <numeric>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// A pixel takes in lines up to this many channels. The copy grows with them, and a line of wider
/// pixels fills the pipeline's steps anyway.
constexpr int64_t widestPixel = 32;

int64_t alignedChannelsOf(ElementType type) { return 16 / bytesOf(type); }

bool needsWidening(const Conv& conv, ElementType type) {
  const auto simple = [](const Window& window) {
    const auto taps = window.tap.extent().integer();
    return taps && window.dilation == 1 && window.stride <= *taps;
  };
  // Wider pixels are only padded, by stageOperands.
  return conv.groups == 1 && !conv.windows.empty() &&
         isTrue(conv.channel.extent() < 4 * widestPixel) &&
         conv.channel.extent().integer().value_or(0) % alignedChannelsOf(type) != 0 &&
         std::ranges::all_of(conv.windows, simple);
}

/// A widened line is fetched again for each of its taps. With many, it is better to pad the
/// channels and let one tile serve them all.
bool prefersHalo(const Conv& conv) {
  const Window& line = conv.windows.back();
  return line.stride == 1 && isTrue((line.tap.extent() >= 5) & (conv.channel.extent() > 16));
}

/// `body` with each axis at its position, and zero where one is out of range or `inside` is false.
Expr paddedAt(const Expr& body, const Exprs& axes, const Exprs& positions, Expr inside) {
  for (size_t index = 0; index < axes.size(); ++index) {
    inside = inside & (positions[index] >= 0) & (positions[index] < axes[index].extent());
  }
  return guardedWhere(inside, substitute(body, axes, positions), zeroOf(body.type()));
}

/// The input positions that a window's outputs read, padding included.
Expr spanOf(const Window& window) {
  return (window.output.extent() - 1) * window.stride + window.tap.extent();
}

Conv widen(Graph& graph, const Conv& conv, const Value& value, ElementType type) {
  const Window& line = conv.windows.back();
  const size_t others = conv.windows.size() - 1;
  // The taps of each other window that a pixel holds, all or one, and then the channels.
  Shape held(others, 1);
  held.push_back(conv.channel.extent());
  for (size_t index = others; index-- > 0;) {
    const Expr& taps = conv.windows[index].tap.extent();
    if (isTrue(product(held) * taps <= widestPixel)) held[index] = taps;
  }
  const int64_t aligned = alignedChannelsOf(type);
  const int64_t unit = aligned / std::gcd(aligned, line.stride);
  const Expr pixel = ceilDivide(product(held), unit) * unit;
  const auto isHeld = [&](size_t index) { return held[index] == conv.windows[index].tap.extent(); };

  Shape shape = {conv.batch.extent()};
  for (size_t index = 0; index < others; ++index) {
    const Window& window = conv.windows[index];
    shape.push_back(isHeld(index) ? window.output.extent() : spanOf(window));
  }
  shape.push_back(ceilDivide(spanOf(line), line.stride) * line.stride * pixel);

  Conv wide = conv;
  wide.channel = axis(conv.channel.id(), line.tap.extent() * pixel);
  wide.groupChannel = axis(conv.groupChannel.id(), wide.channel.extent());
  const Exprs copyAxes = axesOf(shape);
  const Expr ofCopy = copyAxes.back() % pixel, ofFilter = wide.groupChannel % pixel;
  const Exprs inCopy = unflatten(ofCopy, held), inFilter = unflatten(ofFilter, held);
  Exprs inputAxes, source, tapAxes, taps, indices = {conv.batch};
  for (size_t index = 0; index <= others; ++index) {
    const Window& window = conv.windows[index];
    const bool keepsTaps = index < others && !isHeld(index);
    const Window& widened = wide.windows[index] = {
        window.output,
        axis(window.input.id(), keepsTaps ? spanOf(window) : window.output.extent()),
        axis(window.tap.id(), keepsTaps ? window.tap.extent() : 1),
        keepsTaps ? window.stride : 1,
        1,
        0};
    const Expr& position = copyAxes[index + 1];
    inputAxes.push_back(window.input);
    tapAxes.push_back(window.tap);
    if (index == others) {
      source.push_back(position / pixel - window.padding);
      taps.push_back(wide.groupChannel / pixel);
      indices.push_back(widened.input * window.stride * pixel + wide.channel);
    } else {
      source.push_back((keepsTaps ? position : position * window.stride + inCopy[index]) -
                       window.padding);
      taps.push_back(keepsTaps ? widened.tap : inFilter[index]);
      indices.push_back(widened.input);
    }
  }

  // An image that has only been quantised or padded is copied once, not twice.
  Expr input = conv.input;
  while (bytesOf(type) == 1 && isPlainLoad(input) && is<Map>(graph[input.id()]) &&
         !readsMatmul(graph, graph[input.id()])) {
    input = inlineLoad(graph, input);
  }
  const Expr element = paddedAt(input, joined({inputAxes, {conv.channel}}),
                                joined({source, {inCopy.back()}}), ofCopy < product(held));
  const ValueId copy =
      graph.add({type, shape, Map{element}, value.origins, {}, {.narrowed = true}});
  wide.input = graph.at(copy, indices);
  wide.weight = paddedAt(conv.weight, joined({tapAxes, {conv.groupChannel}}),
                         joined({taps, {inFilter.back()}}), ofFilter < product(held));
  return wide;
}

}  // namespace

void widenChannels(Graph& graph, const Arithmetic& arithmetic) {
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    const Value value = graph[id];
    const auto* conv = std::get_if<Conv>(&value.definition);
    const ElementType type = byteOperandOf(value).value_or(arithmetic.operandType(graph, value));
    if (!conv || type == computeType(value.type) || !needsWidening(*conv, type)) continue;
    if (arithmetic.warpgroupMma && prefersHalo(*conv)) continue;
    Conv wide = widen(graph, *conv, value, type);
    graph[id].definition = std::move(wide);
  }
}

}  // namespace smalti::internal::engine
