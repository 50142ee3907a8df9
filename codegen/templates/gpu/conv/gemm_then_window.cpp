// A depthwise convolution or a pooling of a matmul's results, which never leave the chip. A task
// takes a slice of the channels of one image. For a band of its output lines, it multiplies the
// pixels that their windows cover into a patch of shared memory, and then slides the windows over
// the patch. Neighbouring bands each compute the lines that they share.

#include <algorithm>
#include <cmath>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/reductions.h"
#include "codegen/templates/gpu/common/ranking.h"
#include "codegen/templates/gpu/conv/depthwise.h"
#include "codegen/templates/gpu/conv/strip.h"
#include "codegen/templates/gpu/matmul/epilogue.h"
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

std::optional<Footprint> footprintOf(const Conv& conv) {
  if (conv.windows.size() != 2 || !hasFixedWindows(conv)) return std::nullopt;
  const Window &down = conv.windows[0], &across = conv.windows[1];
  const int64_t width = lengthOf(across.input);
  return Footprint{{conv.batch},
                   down.output,
                   across.output,
                   conv.feature,
                   down.stride * width,
                   *spanOf(down, 1).integer() * width,
                   lengthOf(down.tap) * lengthOf(across.tap),
                   conv.batch * lengthOf(down.input) * width};
}

/// A pooling has no windows of its own, so they are read off the offset of its load.
std::optional<Footprint> footprintOf(const Stage& stage, const Reductions& pooling) {
  const Exprs& axes = stage.axes;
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
  found.firstPixel = offset / *channels;
  for (const Expr& position : joined({pooling.inner, {found.line, found.column}})) {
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

/// The producer's results for one band.
class Patch {
 public:
  /// Each task fills it for `bands` bands, with `pixels` pixels from `firstPixelOf` each.
  Patch(Builder& b, const Problem& problem, const Stage& producer, const Schedule& schedule,
        const Expr& firstChannel, int64_t bands, int64_t pixels,
        std::function<Expr(const Expr& band)> firstPixelOf)
      : b_(b),
        problem_{producer, problem.target, problem.sizes},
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
    const Point column = band_.atColumn(firstChannel + tile_[1]);
    bias_ = b.keep(column.orZero(gemm_.bias));
    element_ = keepingColumnLoads(b, gemm_, gemm_.outputs[0].value, column);
  }

  /// Stores each pixel's slice in `scratch`, at the offset that `placeOf` gives.
  void fill(const Expr& band, int scratch, const std::function<Expr(const Expr& pixel)>& placeOf) {
    const Expr &i = tile_[0], &j = tile_[1];
    b_.loop(divideUp(pixels_, lengthOf(i)), [&](const Expr& tile) {
      const Expr pixel = tile * lengthOf(i) + i;
      band_.moveTo(firstPixelOf_(band) + tile * lengthOf(i));
      const Expr sums = b_.tile({i, j}, bias_);
      mainLoop(b_, band_, {sums}, 0, GemmBand::stepsOf(problem_, gemm_));
      const Point point = band_.atResult(firstChannel_ + j).with(problem_.stage.result, sums);
      b_.store(scratch, placeOf(pixel) + band_.columnAt(j), point(element_), pixel < pixels_);
    });
  }

 private:
  Builder& b_;
  const Problem problem_;
  const Gemm gemm_;
  const std::array<Expr, 2> tile_;
  const Expr firstChannel_;
  const int64_t pixels_;
  const std::function<Expr(const Expr&)> firstPixelOf_;
  GemmBand band_;
  Expr bias_;
  Expr element_;  ///< With what it loads for each column in registers
};

int64_t threadsOf(const Problem& problem, const Schedule& schedule) {
  return int64_t{schedule.warps} * problem.target.warpThreads;
}

int64_t stripsAtOnce(const Problem& problem, const Schedule& schedule) {
  return threadsOf(problem, schedule) * schedule.channels / schedule.slice;
}

/// The pixels that a band multiplies.
int64_t pixelsOf(const Stage& stage, const Footprint& footprint, const Schedule& schedule) {
  const int64_t pixels = (schedule.lines - 1) * footprint.lineStep + footprint.reach;
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  return conv
             ? std::min(pixels, lengthOf(conv->windows[0].input) * lengthOf(conv->windows[1].input))
             : pixels;
}

/// A convolution's patch has its padding in it, so that no load needs a mask: a margin at each end
/// of a line, and a first line of zeros that stands for all those above and below the image.
int64_t paddedWidthOf(const Conv& conv, const Schedule& schedule) {
  const Window& across = conv.windows[1];
  return std::max(*spanOf(across, roundUp(lengthOf(across.output), schedule.pixels)).integer(),
                  *across.padding.integer() + lengthOf(across.input));
}

int64_t patchElementsOf(const Stage& stage, const Footprint& footprint, const Schedule& schedule) {
  const int64_t pixels = pixelsOf(stage, footprint, schedule);
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  if (!conv) return pixels * schedule.slice;
  return (pixels / lengthOf(conv->windows[1].input) + 1) * paddedWidthOf(*conv, schedule) *
         schedule.slice;
}

std::string nameOf(std::string_view second, const Schedule& schedule) {
  return fmt::format("gemm_{}x{}_s{}_{}_{}x{}x{}_w{}", schedule.rows, schedule.slice,
                     schedule.stages, second, schedule.lines, schedule.pixels, schedule.channels,
                     schedule.warps);
}

Program convolve(const Problem& problem, const Neighbours& neighbours, const Footprint& footprint,
                 const Schedule& schedule) {
  const Stage& stage = problem.stage;
  const auto& conv = std::get<Conv>(stage.anchor);
  const Window &down = conv.windows[0], &across = conv.windows[1];
  Builder b(stage, nameOf("depthwise", schedule), {schedule.warps});
  // A plane that is pooled stays in one task.
  const int64_t allBands = divideUp(lengthOf(down.output), schedule.lines);
  const int64_t bands = neighbours.pooling ? allBands : 1;
  const Exprs task =
      b.tasks({conv.batch.extent(), allBands / bands, divideUp(conv.groups, schedule.slice)});
  const auto [s, c] = b.arange(stripsAtOnce(problem, schedule), schedule.slice);
  const Point plane =
      Point().with(conv.batch, task[0]).at({conv.feature}, task[2] * schedule.slice + c);

  const int64_t width = lengthOf(across.input), paddedWidth = paddedWidthOf(conv, schedule);
  const int64_t pixels = pixelsOf(stage, footprint, schedule);
  const auto firstOutputOf = [&](const Expr& band) { return (task[1] + band) * schedule.lines; };
  const auto firstLineOf = [&](const Expr& band) {
    return minimum(maximum(firstOutputOf(band) * down.stride - down.padding, 0),
                   lengthOf(down.input) - pixels / width);
  };
  Patch patch(
      b, problem, *neighbours.producer, schedule, task[2] * schedule.slice, bands, pixels,
      [&](const Expr& band) { return plane(footprint.firstPixel) + firstLineOf(band) * width; });
  PlaneWriter writer(b, stage, neighbours.pooling, s, c);

  const int64_t elements = patchElementsOf(stage, footprint, schedule);
  const int scratch = b.scratch(stage.operandType, elements);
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
      const Point place = plane.at({down.output}, output)
                              .with(along, strip % along.extent())
                              .onlyIf(strip < strips);
      const auto read = [&](const Point& tap, const Expr& pixel, const Expr& column) {
        const Expr line = inputOf(down, output, tap(down.tap));
        const Expr inside = (strip < strips) & (line >= 0) & (line < down.input.extent());
        const Expr held = where(inside, line - firstLineOf(band) + 1, 0);
        const Expr x = pixel * across.stride + column * across.dilation;
        return b.load(scratch, (held * paddedWidth + x) * schedule.slice + c);
      };
      writer.write(convolveStrip(b, stage, schedule, place, along, {s, c}, read));
    });
  });
  writer.finish(plane);
  return b.finish(problem.sizes);
}

Program pool(const Problem& problem, const Neighbours& neighbours, const Footprint& footprint,
             const Schedule& schedule) {
  Stage stage = problem.stage;
  Builder b(stage, nameOf("pool", schedule), {schedule.warps});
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
  Patch patch(b, problem, *neighbours.producer, schedule, firstChannel, 1,
              pixelsOf(stage, footprint, schedule), [&](const Expr&) { return firstPixel; });
  const int scratch = b.scratch(stage.operandType, patchElementsOf(stage, footprint, schedule));
  patch.fill(0, scratch, [&](const Expr& pixel) { return pixel * schedule.slice; });

  auto& pooling = std::get<Reductions>(stage.anchor);
  Expr& body = pooling.steps[0].body;
  const Expr load = collect(body, Op::Load)[0];
  const Expr pixel = (load.operand(0) - footprint.channel) / channels - firstPixel;
  body = substitute(body, {load}, {b.load(scratch, pixel * schedule.slice + c, load.mask())});

  const int64_t width = lengthOf(footprint.column), outputs = schedule.lines * width;
  b.loop(divideUp(outputs, lengthOf(s)), [&, s = s, c = c](const Expr& round) {
    const Expr output = round * lengthOf(s) + s;
    const Point place = plane.at({footprint.line}, task[1] * schedule.lines + output / width)
                            .with(footprint.column, output % width);
    reduceInEachLane(b, stage, pooling.inner, place.onlyIf(output < outputs), {s, c});
  });
  return b.finish(problem.sizes);
}

/// Adds `schedule` with each tile of the GEMM and each number of stages that fit.
void addCompletions(const Problem& problem, const Footprint& footprint, bool pools,
                    Schedule schedule, int64_t steps, int64_t stepBytes, double rowCost,
                    std::vector<Rated<Schedule>>& found) {
  const auto& [stage, target, sizes] = problem;
  const int64_t pixels = pixelsOf(stage, footprint, schedule);
  const int64_t patchBytes =
      patchElementsOf(stage, footprint, schedule) * bytesOf(stage.operandType) +
      threadsOf(problem, schedule) * schedule.channels * 4 + 2048;
  const int64_t bands = divideUp(lengthOf(footprint.line), schedule.lines);
  const int64_t bandsOfTask = pools ? bands : 1;
  // A double, since the merger asks whether anything fits with no limit on the images.
  const double tasks = static_cast<double>(sizeOf(footprint.images, sizes)) * bands / bandsOfTask *
                       divideUp(lengthOf(footprint.channel), schedule.slice);
  const int64_t strips = schedule.lines * divideUp(lengthOf(footprint.column), schedule.pixels);
  const double rounds = divideUp(strips, stripsAtOnce(problem, schedule));
  // An activation and a store take about 16 instructions, and a strip shares most of its loads.
  const double perTerm = schedule.pixels == 1 ? 3 : 1.5;
  const double window = 13 + schedule.pixels * schedule.channels * (footprint.terms * perTerm + 16);

  for (const int64_t rows : {64, 128, 256}) {
    const int64_t results = rows * schedule.slice / threadsOf(problem, schedule);
    if (rows < schedule.warps * 16 || results > 32) continue;
    const int64_t tiles = divideUp(pixels, rows);
    const int64_t stageBytes = (rows + schedule.slice) * stepBytes;
    for (const int64_t together : {1, 2, 3}) {
      const int64_t useful = std::min<int64_t>(bandsOfTask * tiles * steps, 6);
      const int64_t stages =
          std::min((target.sharedBytes / together - 1024 - patchBytes) / stageBytes, useful);
      if (stages < std::min<int64_t>(useful, steps > 1 ? 3 : 2) ||
          together * (schedule.warps + 2) > 20)
        continue;
      schedule.rows = rows;
      schedule.stages = static_cast<int>(stages);
      const int64_t fitting = target.sharedBytes / (patchBytes + stages * stageBytes);
      const int64_t allSteps = bandsOfTask * tiles * steps;
      found.push_back(
          {schedule,
           {.tasks = tasks,
            .warps = 1.0 * schedule.warps,
            .concurrency = 1.0 * std::min<int64_t>({fitting, 20 / (schedule.warps + 2), 3}),
            .steps = 1.0 * allSteps,
            .ahead = 0,  // Each tile's epilogue hides the next one's fetch
            .warpgroupMma = 1.0 * rows * schedule.slice * stepBytes,
            .sharedBytes = rows * (1 + schedule.slice / 64.0) * stepBytes,
            .fetchedBytes = (rows * rowCost + schedule.slice) * stepBytes,
            .tmaLines = 1.0 * (rows + schedule.slice),
            .epilogueInstructions =
                bandsOfTask * schedule.warps * (tiles * (25 + results * 16) + rounds * window),
            .epilogueBytes =
                2.0 * bandsOfTask * schedule.lines * lengthOf(footprint.column) * schedule.slice}});
    }
  }
}

Candidates candidatesOf(const Problem& problem, const Neighbours& neighbours) {
  const Stage& stage = problem.stage;
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  const auto footprint =
      conv ? footprintOf(*conv) : footprintOf(stage, std::get<Reductions>(stage.anchor));
  if (!footprint) return {};
  const Stage& first = *neighbours.producer;
  const auto* firstConv = std::get_if<Conv>(&first.anchor);
  if (firstConv && !hasFixedWindows(*firstConv)) return {};
  const Problem before{first, problem.target, problem.sizes};
  const Gemm gemm = gemmOf(before);
  if (feedOf(first, gemm) != Feed::Copied) return {};
  const int64_t steps = GemmBand::stepsOf(before, gemm).integer().value();

  const int64_t height = lengthOf(footprint->line);
  const int64_t pixels = !conv ? 1 : longestStripFor(lengthOf(footprint->column));
  const int64_t tileK = tileKOf(before, gemm);
  // Rows that start inside a cache line, as the overlapping ones of an RGB image do, came from an
  // H100's L2 cache at a third of the rate.
  const bool straddles = gemm.image && knownMultiple(gemm.image->strides.end()[-2]) % tileK != 0;
  const double rowCost = straddles ? 3 : 1;
  const auto cycles = [&](const auto& it) { return cyclesOf(it.work, problem.target.processors); };
  std::vector<Rated<Schedule>> rated;
  for (const int64_t slice : {32, 64}) {
    for (const int warps : {4, 8, 16}) {
      for (const int64_t channels : {conv ? 4 : 8, conv ? 2 : 4}) {
        std::vector<Rated<Schedule>> alike;
        for (int64_t lines = 1; lines <= std::min<int64_t>(height, 32); ++lines) {
          addCompletions(problem, *footprint, neighbours.pooling.has_value(),
                         {{channels, pixels}, slice, lines, warps}, steps,
                         tileK * bytesOf(first.operandType), rowCost, alike);
        }
        if (!alike.empty()) rated.push_back(std::ranges::min(alike, {}, cycles));
      }
    }
  }
  return fastestOf(problem, rated, [=, write = conv ? convolve : pool](const Schedule& schedule) {
    return write(problem, neighbours, *footprint, schedule);
  });
}

/// The one Load with which `stage` slides windows over `channels` channels, if it does that.
Expr windowLoadOf(const Stage& stage, const Expr& channels) {
  if (const auto* conv = std::get_if<Conv>(&stage.anchor)) return imageLoadOf(*conv, channels);
  const auto& pooling = std::get<Reductions>(stage.anchor);
  const Exprs loads = collect(pooling.steps[0].body, Op::Load);
  const auto alongRow = [&](const Output& it) { return containsAny(it.offset, pooling.inner); };
  const bool plain = loads.size() == 1 && !stage.axes.empty() &&
                     stage.axes.back().extent() == channels &&
                     std::ranges::none_of(stage.outputs, alongRow);
  return plain ? loads[0] : Expr();
}

/// Measured on an H100. A task takes 32 channels, and a whole plane if it also sums that.
bool hasEnoughTasks(const Dense& gemm, const Conv* conv, bool pools, const Target& target) {
  const double slices = std::ceil(typicalCount(gemm.columns) / 32);
  if (!conv) return typicalCount(gemm.rows) * slices >= target.processors * 4096.0;
  const double images = typicalCount({conv->batch});
  return !pools || images * slices >= target.processors || typicalCount(gemm.rows) / images <= 200;
}

}  // namespace

Verdict acceptGemmThenWindow(const Kernel& kernel, const Target& target) {
  const std::vector<Stage>& stages = kernel.stages;
  if (stages.size() < 2 || stages.size() > 3 || !feeds(stages[0], stages[1])) return {};
  const Stage& producer = stages[0];
  const auto gemm = asDense(producer);
  const auto* conv = std::get_if<Conv>(&stages[1].anchor);
  const bool pools = stages.size() == 3;
  if (!gemm || (conv ? !isUnrollableDepthwise(*conv) : !stages[1].is<Reductions>()) ||
      (pools && !(conv && stages[2].is<Reductions>()))) {
    return {};
  }
  if (!handsOverMatrix(kernel, gemm->rows, gemm->columns,
                       windowLoadOf(stages[1], countOf(gemm->columns)))) {
    return Refusal{"the GEMM's results are not read only by windows over an image"};
  }
  const ElementType type = producer.buffers[producer.outputs[0].buffer].type;
  if (!usesWarpgroupMma(target, producer.operandType) || bytesOf(type) > 2 ||
      (conv && (bytesOf(type) != 2 || stages[1].operandType != type))) {
    return Refusal{"it needs warpgroup MMA, and a narrow type between them that the windows take"};
  }
  if (gemm->depth > 256)
    return Refusal{"with K over 256 the GEMM is bound by arithmetic, and is faster alone"};
  if (!hasEnoughTasks(*gemm, conv, pools, target)) return Refusal{"it would have too few tasks"};

  Neighbours neighbours{producer};
  if (pools) {
    const auto pooling = poolingOf(stages[1], stages[2], target);
    if (const auto* refusal = std::get_if<Refusal>(&pooling)) return *refusal;
    neighbours.pooling = std::get<TrailingSum>(pooling);
  }
  Stage window = withoutOnChipOutputs(stages[1]);
  window.operandType = type;
  if (candidatesOf({window, target}, neighbours).empty())
    return Refusal{"its windows are not fixed, or too few lines fit in shared memory"};
  return accepted(window, target, [neighbours](const Problem& problem) {
    return candidatesOf(problem, neighbours);
  });
}

}  // namespace smalti::internal::codegen
