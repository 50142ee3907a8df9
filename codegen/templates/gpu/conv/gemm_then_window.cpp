// A depthwise convolution or a pooling of a matmul's results, which never leave the chip. A task
// takes a slice of the channels of one image. For a band of its output lines, it multiplies the
// pixels that their windows cover into a patch of shared memory, and then slides the windows over
// the patch. Neighbouring bands each compute the lines that they share.

#include <algorithm>
#include <cmath>

#include "codegen/templates/common/reductions.h"
#include "codegen/templates/gpu/conv/strip.h"
#include "codegen/templates/gpu/matmul/gemm.h"
#include "codegen/tile/length.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

struct Schedule : Strip {
  int64_t slice;  ///< Channels of a task
  int64_t lines;  ///< Of output, in a band
  int warps;
  int64_t rows = 0;  ///< Of one tile of the matmul
  int stages = 0;
};

/// How the windows move over the matmul's rows, which are pixels.
struct Footprint {
  Exprs images;
  Expr line, column, channel;  ///< The anchor's axes
  int64_t lineStep;            ///< From the first pixel of a line's windows to the next line's
  int64_t reach;               ///< The pixels from first to last under one line's windows
  int64_t terms;               ///< Of one window
  Expr firstPixel;             ///< Under the first window of the image; may lie before the image
};

int64_t spanOf(const Window& window, int64_t outputs) {
  return (outputs - 1) * window.stride + (lengthOf(window.tap) - 1) * window.dilation + 1;
}

bool isFixed(const Window& window) {
  return window.input.extent().integer() && window.output.extent().integer() &&
         window.padding.integer() >= 0;
}

std::optional<Footprint> footprintOf(const Conv& conv) {
  if (conv.windows.size() != 2 || !std::ranges::all_of(conv.windows, isFixed)) return std::nullopt;
  const Window &down = conv.windows[0], &across = conv.windows[1];
  const int64_t width = lengthOf(across.input);
  return Footprint{{conv.batch},
                   down.output,
                   across.output,
                   conv.feature,
                   down.stride * width,
                   spanOf(down, 1) * width,
                   lengthOf(down.tap) * lengthOf(across.tap),
                   conv.batch * lengthOf(down.input) * width};
}

/// A pooling has no windows of its own, so they are read off the offset of its load.
std::optional<Footprint> footprintOf(const Kernel& kernel, const Reductions& pooling) {
  const Exprs& axes = kernel.axes;
  Expr offset = pooling.steps[0].body;
  const Exprs loads = collect(offset, Op::Load);
  if (axes.size() < 3 || pooling.steps.size() != 1 || loads.size() != 1) return std::nullopt;
  Footprint found{
      {axes.begin(), axes.end() - 3}, axes.end()[-3], axes.end()[-2], axes.back(), 0, 1};
  const auto channels = found.channel.extent().integer();
  offset = loads[0].operand(0) - found.channel;
  if (!channels || contains(offset, found.channel) || knownMultiple(offset) % *channels != 0) {
    return std::nullopt;
  }
  Exprs moving = pooling.inner;
  moving.insert(moving.end(), {found.line, found.column});
  found.firstPixel = offset / *channels;
  for (const Expr& position : moving) {
    const auto step = strideOf(found.firstPixel, position).value_or(-1).integer();
    if (!(step >= 0) || !position.extent().integer()) return std::nullopt;
    found.firstPixel = found.firstPixel - position * *step;
    if (position == found.line) {
      found.lineStep = *step;
    } else {
      found.reach += (lengthOf(position) - 1) * *step;
    }
  }
  found.terms = *countOf(pooling.inner).integer();
  return found;
}

/// The prequel's results for one band.
class Patch {
 public:
  /// Each task fills it for `bands` bands, with `pixels` pixels from `firstPixelOf` each.
  Patch(Builder& b, const Problem& problem, const Schedule& schedule, const Expr& firstChannel,
        int64_t bands, int64_t pixels, std::function<Expr(const Expr& band)> firstPixelOf)
      : b_(b),
        kernel_(prequelOf(problem.kernel)),
        problem_{kernel_, problem.target, problem.sizes},
        gemm_(gemmOf(problem_)),
        tile_(b.arange(schedule.rows, schedule.slice)),
        firstChannel_(firstChannel),
        pixels_(pixels),
        firstPixelOf_(std::move(firstPixelOf)),
        band_(b, problem_, gemm_, 0, 0, tile_[0]) {
    const Expr steps = GemmBand::stepsOf(problem_, gemm_);
    const int64_t tiles = divideUp(pixels, schedule.rows);
    const Expr step = b.newAxis(bands * tiles * steps);
    band_.moveTo(firstPixelOf_(step / steps / tiles) + step / steps % tiles * schedule.rows);
    band_.pipelineOperands(step, step % steps, firstChannel, tile_[1], schedule.stages);
    bias_ = b.keep(band_.atColumn(firstChannel + tile_[1]).orZero(gemm_.bias));
  }

  /// Stores each pixel's slice in `scratch`, at the offset that `placeOf` gives.
  void fill(const Expr& band, int scratch, const std::function<Expr(const Expr& pixel)>& placeOf) {
    const Expr &i = tile_[0], &j = tile_[1];
    b_.loop(divideUp(pixels_, lengthOf(i)), [&](const Expr& tile) {
      const Expr pixel = tile * lengthOf(i) + i;
      band_.moveTo(firstPixelOf_(band) + tile * lengthOf(i));
      const Expr sums = b_.tile({i, j}, bias_);
      band_.multiply(sums, 0, GemmBand::stepsOf(problem_, gemm_));
      const Point point = band_.atResult(firstChannel_ + j).with(kernel_.result, sums);
      b_.store(scratch, placeOf(pixel) + band_.columnAt(j), point(gemm_.outputs[0].value),
               pixel < pixels_);
    });
  }

 private:
  Builder& b_;
  const Kernel kernel_;
  const Problem problem_;
  const Gemm gemm_;
  const std::array<Expr, 2> tile_;
  const Expr firstChannel_;
  const int64_t pixels_;
  const std::function<Expr(const Expr&)> firstPixelOf_;
  GemmBand band_;
  Expr bias_;
};

int64_t threadsOf(const Problem& problem, const Schedule& schedule) {
  return int64_t{schedule.warps} * problem.target.warpThreads;
}

int64_t stripsAtOnce(const Problem& problem, const Schedule& schedule) {
  return threadsOf(problem, schedule) * schedule.channels / schedule.slice;
}

/// The pixels that a band multiplies.
int64_t pixelsOf(const Kernel& kernel, const Footprint& footprint, const Schedule& schedule) {
  const int64_t pixels = (schedule.lines - 1) * footprint.lineStep + footprint.reach;
  const auto* conv = std::get_if<Conv>(&kernel.anchor);
  return conv
             ? std::min(pixels, lengthOf(conv->windows[0].input) * lengthOf(conv->windows[1].input))
             : pixels;
}

/// A convolution's patch has its padding in it, so that no load needs a mask: a margin at each end
/// of a line, and a first line of zeros that stands for all those above and below the image.
int64_t paddedWidthOf(const Conv& conv, const Schedule& schedule) {
  const Window& across = conv.windows[1];
  return std::max(spanOf(across, roundUp(lengthOf(across.output), schedule.pixels)),
                  *across.padding.integer() + lengthOf(across.input));
}

int64_t patchElementsOf(const Kernel& kernel, const Footprint& footprint,
                        const Schedule& schedule) {
  const int64_t pixels = pixelsOf(kernel, footprint, schedule);
  const auto* conv = std::get_if<Conv>(&kernel.anchor);
  if (!conv) return pixels * schedule.slice;
  return (pixels / lengthOf(conv->windows[1].input) + 1) * paddedWidthOf(*conv, schedule) *
         schedule.slice;
}

std::string nameOf(std::string_view second, const Schedule& schedule) {
  return fmt::format("product_{}x{}_s{}_{}_{}x{}x{}_w{}", schedule.rows, schedule.slice,
                     schedule.stages, second, schedule.lines, schedule.pixels, schedule.channels,
                     schedule.warps);
}

Program convolve(const Problem& problem, const Footprint& footprint, const Schedule& schedule) {
  const Kernel& kernel = problem.kernel;
  const auto& conv = std::get<Conv>(kernel.anchor);
  const Window &down = conv.windows[0], &across = conv.windows[1];
  Builder b(kernel, nameOf("depthwise", schedule), {schedule.warps});
  // A plane that is pooled stays in one task.
  const int64_t allBands = divideUp(lengthOf(down.output), schedule.lines);
  const int64_t bands = kernel.sequel ? allBands : 1;
  const Exprs task =
      b.tasks({conv.batch.extent(), allBands / bands, divideUp(conv.groups, schedule.slice)});
  const auto [s, c] = b.arange(stripsAtOnce(problem, schedule), schedule.slice);
  const Point plane =
      Point().with(conv.batch, task[0]).at({conv.feature}, task[2] * schedule.slice + c);

  const int64_t width = lengthOf(across.input), paddedWidth = paddedWidthOf(conv, schedule);
  const int64_t pixels = pixelsOf(kernel, footprint, schedule);
  const auto firstOutputOf = [&](const Expr& band) { return (task[1] + band) * schedule.lines; };
  const auto firstLineOf = [&](const Expr& band) {
    return minimum(maximum(firstOutputOf(band) * down.stride - down.padding, 0),
                   lengthOf(down.input) - pixels / width);
  };
  Patch patch(b, problem, schedule, task[2] * schedule.slice, bands, pixels, [&](const Expr& band) {
    return plane(footprint.firstPixel) + firstLineOf(band) * width;
  });
  PlaneWriter writer(b, kernel, s, c);

  const int64_t elements = patchElementsOf(kernel, footprint, schedule);
  const int scratch = b.scratch(kernel.operandType, elements);
  const Expr lane = b.arange(threadsOf(problem, schedule) * 8);
  b.loop(divideUp(elements, lengthOf(lane)), [&](const Expr& round) {
    const Expr offset = round * lengthOf(lane) + lane;
    b.store(scratch, offset, 0.0, offset < elements);
  });

  const Expr along = stripAxes(b, conv, schedule.pixels).back();
  const int64_t strips = schedule.lines * lengthOf(along);
  b.loop(bands, [&, s = s, c = c](const Expr& band) {
    patch.fill(band, scratch, [&](const Expr& pixel) {
      return ((pixel / width + 1) * paddedWidth + pixel % width + across.padding) * schedule.slice;
    });
    b.loop(divideUp(strips, lengthOf(s)), [&](const Expr& round) {
      const Expr strip = round * lengthOf(s) + s;
      const Expr output = firstOutputOf(band) + strip / along.extent();
      Point place = plane.at({down.output}, output).with(along, strip % along.extent());
      place.valid = place.valid & (strip < strips);
      const auto read = [&](const Point& tap, const Expr& pixel, int64_t column) {
        const Expr line = output * down.stride + tap(down.tap) * down.dilation - down.padding;
        const Expr inside = (strip < strips) & (line >= 0) & (line < down.input.extent());
        const Expr held = where(inside, line - firstLineOf(band) + 1, 0);
        const Expr x = pixel * across.stride + column * across.dilation;
        return b.load(scratch, (held * paddedWidth + x) * schedule.slice + c);
      };
      writer.write(convolveStrip(b, kernel, schedule, place, along, {s, c}, read));
    });
  });
  writer.finish(plane);
  return b.finish(problem.sizes);
}

Program pool(const Problem& problem, const Footprint& footprint, const Schedule& schedule) {
  Kernel kernel = problem.kernel;
  Builder b(kernel, nameOf("pool", schedule), {schedule.warps});
  const int64_t channels = lengthOf(footprint.channel);
  const Exprs task =
      b.tasks({countOf(footprint.images), divideUp(lengthOf(footprint.line), schedule.lines),
               divideUp(channels, schedule.slice)});
  const auto [s, c] = b.arange(stripsAtOnce(problem, schedule), schedule.slice);
  const Expr firstChannel = task[2] * schedule.slice;
  const Point plane =
      Point().within(footprint.images, task[0]).at({footprint.channel}, firstChannel + c);

  Expr firstPixel =
      maximum(plane(footprint.firstPixel) + task[1] * schedule.lines * footprint.lineStep, 0);
  Patch patch(b, problem, schedule, firstChannel, 1, pixelsOf(kernel, footprint, schedule),
              [&](const Expr&) { return firstPixel; });
  const int scratch = b.scratch(kernel.operandType, patchElementsOf(kernel, footprint, schedule));
  patch.fill(0, scratch, [&](const Expr& pixel) { return pixel * schedule.slice; });

  auto& pooling = std::get<Reductions>(kernel.anchor);
  Expr& body = pooling.steps[0].body;
  const Expr load = collect(body, Op::Load)[0];
  const Expr pixel = (load.operand(0) - footprint.channel) / channels - firstPixel;
  body = substitute(body, {load}, {b.load(scratch, pixel * schedule.slice + c, load.mask())});

  const int64_t width = lengthOf(footprint.column), outputs = schedule.lines * width;
  b.loop(divideUp(outputs, lengthOf(s)), [&, s = s, c = c](const Expr& round) {
    const Expr output = round * lengthOf(s) + s;
    Point place = plane.at({footprint.line}, task[1] * schedule.lines + output / width)
                      .with(footprint.column, output % width);
    place.valid = place.valid & (output < outputs);
    reduceInEachLane(b, kernel, pooling.inner, place, {s, c});
  });
  return b.finish(problem.sizes);
}

struct Rated {
  Schedule schedule;
  double cycles;
};

/// Completes a schedule with the matmul's tiles and stages, if it fits. The time is in
/// clock cycles, and its constants are a fit to `--tune-log` timings on an H100.
std::optional<Rated> rate(const Problem& problem, const Footprint& footprint, Schedule schedule,
                          int64_t steps, int64_t tileK) {
  const auto& [kernel, target, sizes] = problem;
  const int64_t pixels = pixelsOf(kernel, footprint, schedule);
  const int64_t patchBytes = patchElementsOf(kernel, footprint, schedule) * 2 +
                             threadsOf(problem, schedule) * schedule.channels * 4 + 2048;
  const int64_t bands = divideUp(lengthOf(footprint.line), schedule.lines);
  const int64_t bandsOfTask = kernel.sequel ? bands : 1;
  // A double, since the planner asks whether anything fits with no limit on the images.
  const double tasks = static_cast<double>(sizeOf(footprint.images, sizes)) * bands / bandsOfTask *
                       divideUp(lengthOf(footprint.channel), schedule.slice);
  const int64_t strips = schedule.lines * divideUp(lengthOf(footprint.column), schedule.pixels);
  const double rounds = divideUp(strips, stripsAtOnce(problem, schedule));
  const double perTerm = schedule.pixels == 1 ? 3 : 1.54;
  const double window =
      13 + schedule.pixels * schedule.channels * (footprint.terms * perTerm + 15.6);

  std::optional<Rated> best;
  for (const int64_t rows : {64, 128, 256}) {
    const int64_t results = rows * schedule.slice / threadsOf(problem, schedule);
    if (rows < schedule.warps * 16 || results > 32) continue;
    const int64_t tiles = divideUp(pixels, rows);
    const int64_t stageBytes = (rows + schedule.slice) * tileK * 2;
    for (const int64_t together : {1, 2, 3}) {
      const int64_t useful = std::min<int64_t>(bandsOfTask * tiles * steps, 6);
      const int64_t stages =
          std::min((target.sharedBytes / together - 1024 - patchBytes) / stageBytes, useful);
      if (stages < std::min<int64_t>(useful, steps > 1 ? 3 : 2) ||
          together * (schedule.warps + 2) > 20)
        continue;
      const double instructions = tiles * (25.5 + results * 15.8) + rounds * window;
      const double copies = tiles * steps * (rows + schedule.slice) * std::max(tileK / 16.0, 2.0);
      const double alone = bandsOfTask * (instructions * std::max(schedule.warps / 4.0, 1.23) +
                                          tiles * steps * 250) +
                           1700;
      const double each = std::ceil(tasks / target.processors);
      const double busy =
          each * bandsOfTask * std::hypot(instructions * schedule.warps / 4, copies);
      const double serial = std::ceil(each / together) * alone;
      const double cycles = std::max(busy, serial) + std::min(busy, serial) * 0.14;
      schedule.rows = rows;
      schedule.stages = static_cast<int>(stages);
      if (!best || cycles < best->cycles) best = {schedule, cycles};
    }
  }
  return best;
}

}  // namespace

Candidates gemmThenWindowCandidates(const Problem& problem) {
  const Kernel& kernel = problem.kernel;
  const auto* conv = std::get_if<Conv>(&kernel.anchor);
  const auto footprint =
      conv ? footprintOf(*conv) : footprintOf(kernel, std::get<Reductions>(kernel.anchor));
  if (!footprint) return {};
  const Kernel first = prequelOf(kernel);
  // Whether its patches can be copied must not depend on the sizes of a run.
  const auto* firstConv = std::get_if<Conv>(&first.anchor);
  if (firstConv && !std::ranges::all_of(firstConv->windows, isFixed)) return {};
  const Problem before{first, problem.target, problem.sizes};
  const Gemm gemm = gemmOf(before);
  if (feedOf(first, gemm) != Feed::Copied) return {};
  const int64_t steps = GemmBand::stepsOf(before, gemm).integer().value();

  const int64_t height = lengthOf(footprint->line);
  const int64_t pixels = !conv ? 1 : lengthOf(footprint->column) % 7 == 0 ? 7 : 8;
  std::vector<Rated> rated;
  for (const int64_t slice : {32, 64}) {
    for (const int warps : {4, 8, 16}) {
      for (const int64_t channels : {conv ? 4 : 8, conv ? 2 : 4}) {
        std::vector<Rated> alike;
        for (int64_t lines = 1; lines <= std::min<int64_t>(height, 32); ++lines) {
          if (const auto one = rate(problem, *footprint, {{channels, pixels}, slice, lines, warps},
                                    steps, tileKOf(before, gemm))) {
            alike.push_back(*one);
          }
        }
        if (!alike.empty()) rated.push_back(std::ranges::min(alike, {}, &Rated::cycles));
      }
    }
  }
  std::ranges::stable_sort(rated, {}, &Rated::cycles);
  Candidates found;
  for (const Rated& each : rated) {
    found.push_back([=] { return (conv ? convolve : pool)(problem, *footprint, each.schedule); });
  }
  return found;
}

}  // namespace smalti::internal::codegen
