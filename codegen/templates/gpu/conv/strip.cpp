#include "codegen/templates/gpu/conv/strip.h"

#include <map>

namespace smalti::internal::codegen {
namespace {

constexpr int64_t mostUnrolledProducts = 1024;

const Conv& convOf(const Stage& stage) { return std::get<Conv>(stage.anchor); }

Expr packedWeight(Builder& b, const Stage& stage) {
  const Conv& conv = convOf(stage);
  const Expr& weight = conv.weight;
  if (!isPackable(stage, weight)) return weight;
  const Exprs axes = joined({conv.depth(), {conv.feature}});
  return b.load(b.pack(stage.operandType, axes, weight), flatten(axes, extentsOf(axes)));
}

}  // namespace

InputReader readerOf(const Conv& conv) {
  return [&conv](const Point& tap, const Expr& pixel, const Expr& column) {
    const Expr group = tap(conv.feature) / (conv.feature.extent() / conv.groups);
    Point input =
        tap.with(conv.channel, group * conv.groupChannel.extent() + tap(conv.groupChannel));
    for (const Window& window : std::span(conv.windows).first(conv.windows.size() - 1)) {
      input = underTap(input, window, tap(window.output), tap(window.tap));
    }
    return underTap(input, conv.windows.back(), pixel, column).orZero(conv.input);
  };
}

Exprs stripAxes(Builder& b, const Conv& conv, int64_t pixels) {
  Exprs axes;
  for (const Window& window : conv.windows) axes.push_back(window.output);
  axes.back() = b.newAxis(ceilDivide(axes.back().extent(), pixels));
  return axes;
}

std::vector<Point> convolveStrip(Builder& b, const Stage& stage, const Strip& strip,
                                 const Point& place, const Expr& along, const Exprs& lanes,
                                 const InputReader& read) {
  const Conv& conv = convOf(stage);
  const Window& last = conv.windows.back();
  const std::span outer(conv.windows.begin(), conv.windows.end() - 1);
  const int64_t width = *last.tap.extent().integer();
  const Expr firstPixel = place(along) * strip.pixels;
  const Expr weight = packedWeight(b, stage);
  Exprs outerTaps;
  for (const Window& window : outer) outerTaps.push_back(window.tap);
  outerTaps.push_back(conv.groupChannel);

  const Expr bias = b.tile(lanes, place(conv.bias));
  Exprs sums;
  for (int64_t pixel = 0; pixel < strip.pixels; ++pixel) sums.push_back(b.tile(lanes, bias));
  const auto addColumns = [&](const Point& tap, const Expr& first, int64_t count) {
    Exprs weights;
    for (int64_t column = 0; column < count; ++column) {
      weights.push_back(b.tile(lanes, tap.with(last.tap, first + column)(weight)));
    }
    std::map<int64_t, Expr> inputs;
    Exprs updated = sums;
    for (int64_t pixel = 0; pixel < strip.pixels; ++pixel) {
      for (int64_t column = 0; column < count; ++column) {
        Expr& kept = inputs[pixel * last.stride + column * last.dilation];
        if (!kept.defined()) kept = b.tile(lanes, read(tap, firstPixel + pixel, first + column));
        updated[pixel] = multiplyAdd(kept, weights[column], updated[pixel]);
      }
    }
    for (int64_t pixel = 0; pixel < strip.pixels; ++pixel) b.assign(sums[pixel], updated[pixel]);
  };
  const auto addLine = [&](const Expr& line) {
    const Point tap = place.within(outerTaps, line);
    const int64_t run = columnsAtOnce(width), rest = width % run;
    b.loop(width / run, [&](const Expr& part) { addColumns(tap, part * run, run); });
    if (rest > 0) addColumns(tap, width - rest, rest);
  };
  const int64_t lines = *countOf(outerTaps).integer();
  if (lines * width * strip.pixels * strip.channels <= mostUnrolledProducts) {
    for (int64_t line = 0; line < lines; ++line) addLine(line);
  } else {
    b.loop(lines, addLine);
  }

  std::vector<Point> points;
  for (int64_t pixel = 0; pixel < strip.pixels; ++pixel) {
    points.push_back(place.at({last.output}, firstPixel + pixel).with(stage.result, sums[pixel]));
  }
  return points;
}

PlaneWriter::PlaneWriter(Builder& b, const Stage& stage, const std::optional<TrailingSum>& pooling,
                         const Expr& strips, const Expr& channels)
    : b_(b), stage_(stage), pooling_(pooling), lanes_{strips, channels} {
  if (pooling) partial_ = b.tile(lanes_, realConstant(pooling->term.type(), 0));
}

void PlaneWriter::write(const std::vector<Point>& pixels) {
  for (Point point : pixels) {
    if (pooling_) {
      const Expr element = b_.tile(lanes_, point(pooling_->element));
      // Where the element is stored too, that store reports an overflow.
      const Buffer& through = pooling_->through;
      const Expr rounded = asStored(through.type, through.mayOverflow || !through.onChip, element);
      const Expr term = substitute(pooling_->term, {pooling_->stored}, {rounded});
      b_.assign(partial_, partial_ + where(point.valid, term, 0));
      point = point.with(pooling_->element, element);
    }
    for (const Output& output : stage_.outputs) storeOutput(b_, output, point);
  }
}

void PlaneWriter::finish(const Point& plane) {
  if (!pooling_) return;
  const Point pooled = plane.with(pooling_->column, 0)
                           .with(pooling_->result, b_.reduce(Combiner::Sum, partial_, {lanes_[0]}));
  for (const Output& output : pooling_->outputs) storeOutput(b_, output, pooled);
}

}  // namespace smalti::internal::codegen
