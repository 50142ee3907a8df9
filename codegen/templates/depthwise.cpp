// Depthwise convolution on a GPU. It has too little arithmetic for the matrix unit: each thread
// takes a few channels of a strip of pixels, and reuses every input across the strip's windows.

#include "codegen/templates/depthwise.h"

#include <algorithm>
#include <numeric>

#include "codegen/templates/access.h"
#include "ops/error.h"

namespace smalti::codegen {
namespace {

constexpr int64_t widestFilter = 16;
constexpr int warps = 4;

struct Schedule {
  int64_t channels;  ///< Of one thread
  int64_t pixels;    ///< Of one thread, along the last dimension
};

Program depthwise(const Problem& problem, const Schedule& schedule) {
  const Kernel& kernel = problem.kernel;
  const auto& conv = std::get<Conv>(kernel.anchor);
  const Window& last = conv.windows.back();
  const std::span outer(conv.windows.begin(), conv.windows.end() - 1);
  const int64_t width = *last.tap.extent().integer();
  Builder b(kernel, fmt::format("depthwise_{}x{}", schedule.pixels, schedule.channels), {warps});

  Exprs places = {conv.batch};
  Exprs outerTaps;
  for (const Window& window : outer) {
    places.push_back(window.output);
    outerTaps.push_back(window.tap);
  }
  const Expr strip = b.newAxis(ceilDivide(last.output.extent(), schedule.pixels));
  places.insert(places.end(), {strip, conv.feature});
  const int64_t span = warps * problem.target.warpThreads * schedule.channels;
  const Expr task = b.tasks({ceilDivide(product(extentsOf(places)), span)})[0];
  const Expr lane = b.arange(span);
  const Point place = Point().at(places, task * span + lane);
  const Expr feature = place(conv.feature);
  const Expr firstPixel = place(strip) * schedule.pixels;

  Exprs weightAxes = outerTaps;
  weightAxes.insert(weightAxes.end(), {last.tap, conv.feature});
  const Expr weight = isPackable(kernel, conv.weight)
                          ? b.load(b.pack(kernel.operandType, weightAxes,
                                          Point().with(conv.groupChannel, 0)(conv.weight)),
                                   flatten(weightAxes, extentsOf(weightAxes)))
                          : conv.weight;

  const Expr bias = b.tile({lane}, place(conv.bias));
  Exprs sums;
  for (int64_t pixel = 0; pixel < schedule.pixels; ++pixel) sums.push_back(b.tile({lane}, bias));
  const auto addLine = [&](const Expr& line) {
    const Point tap = place.within(outerTaps, line).with(conv.groupChannel, 0);
    Point input = place.with(conv.channel, feature);
    for (const Window& window : outer) {
      input = underTap(input, window, place(window.output), tap(window.tap));
    }
    Exprs weights;
    for (int64_t column = 0; column < width; ++column) {
      weights.push_back(b.tile({lane}, tap.with(last.tap, column)(weight)));
    }
    std::map<int64_t, Expr> inputs;
    for (int64_t pixel = 0; pixel < schedule.pixels; ++pixel) {
      for (int64_t column = 0; column < width; ++column) {
        Expr& kept = inputs[pixel * last.stride + column * last.dilation];
        if (kept.defined()) continue;
        kept = b.tile({lane}, underTap(input, last, firstPixel + pixel, column).orZero(conv.input));
      }
    }
    for (int64_t pixel = 0; pixel < schedule.pixels; ++pixel) {
      Expr sum = sums[pixel];
      for (int64_t column = 0; column < width; ++column) {
        sum =
            multiplyAdd(inputs[pixel * last.stride + column * last.dilation], weights[column], sum);
      }
      b.assign(sums[pixel], sum);
    }
  };
  const int64_t lines = *product(extentsOf(outerTaps)).integer();
  if (lines * width * schedule.pixels * schedule.channels <= 1024) {
    for (int64_t line = 0; line < lines; ++line) addLine(line);
  } else {
    b.loop(lines, addLine);
  }

  for (int64_t pixel = 0; pixel < schedule.pixels; ++pixel) {
    const Point point =
        place.at({last.output}, firstPixel + pixel).with(kernel.result, sums[pixel]);
    for (const Output& output : kernel.outputs) storeOutput(b, output, point);
  }
  return b.finish(problem.sizes);
}

}  // namespace

Candidates depthwiseCandidates(const Problem& problem) {
  const auto& conv = std::get<Conv>(problem.kernel.anchor);
  const auto small = [](const Window& window) {
    return window.tap.extent().integer().value_or(INT64_MAX) <= widestFilter;
  };
  if (conv.windows.empty() || conv.feature.extent().integer() != conv.groups ||
      conv.groupChannel.extent().integer() != 1 ||
      !std::all_of(conv.windows.begin(), conv.windows.end(), small)) {
    return {};
  }
  // The most reuse that still leaves every processor a few hundred threads.
  const int64_t line = evaluate(conv.windows.back().output.extent(), problem.sizes);
  const int64_t share =
      sizeOf(problem.kernel.axes, problem.sizes) / (problem.target.processors * 256);
  const int64_t strip = line % 7 == 0 ? 7 : 8;
  std::vector<Schedule> schedules = {{4, strip}, {8, 4}, {4, 4}, {2, strip},
                                     {8, 2},     {4, 2}, {4, 1}, {2, 1}};
  std::stable_partition(schedules.begin(), schedules.end(), [&](const Schedule& schedule) {
    return schedule.channels * schedule.pixels <= std::max<int64_t>(share, 2) &&
           schedule.pixels <= line;
  });
  Candidates found;
  for (Schedule schedule : schedules) {
    schedule.channels = std::gcd(schedule.channels, conv.groups);
    found.push_back([=] { return depthwise(problem, schedule); });
  }
  return found;
}

}  // namespace smalti::codegen
