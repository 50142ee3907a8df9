// Depthwise convolution on a GPU, which has too little arithmetic for the MMA unit; and other small
// groups, where there is no such unit.

#include "codegen/templates/gpu/conv/depthwise.h"

#include <algorithm>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/common/ranking.h"
#include "codegen/templates/gpu/conv/strip.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

struct Schedule : Strip {
  // When pooling, a task takes a slice of the channels of one image, some strips at a time.
  int64_t slice = 0;
  int64_t strips = 0;
};

const Conv& convOf(const Stage& stage) { return std::get<Conv>(stage.anchor); }

/// Whether neighbours in the input's memory are pixels of a line, rather than channels.
bool isPlanar(const Problem& problem) {
  const Conv& conv = convOf(problem.stage);
  return conv.input.op() == Op::Load && conv.channel.extent() != 1 &&
         firstStep(conv.input.operand(0), conv.channel, problem.sizes) >= 32;
}

Program depthwise(const Problem& problem, const Schedule& schedule) {
  const Stage& stage = problem.stage;
  const Conv& conv = convOf(stage);
  const BlockConfig config;
  Builder b(stage, fmt::format("depthwise_{}x{}", schedule.pixels, schedule.channels), config);
  Exprs places = stripAxes(b, conv, schedule.pixels);
  const Expr strip = places.back();
  places.insert(places.begin(), conv.batch);
  places.insert(isPlanar(problem) ? places.begin() + 1 : places.end(), conv.feature);
  const int64_t span = config.warps * problem.target.warpThreads * schedule.channels;
  const Expr task = b.tasks({ceilDivide(countOf(places), span)})[0];
  const Expr lane = b.arange(span);
  const Point place = Point().at(places, task * span + lane);
  for (const Point& point :
       convolveStrip(b, stage, schedule, place, strip, {lane}, readerOf(conv))) {
    for (const Output& output : stage.outputs) storeOutput(b, output, point);
  }
  return b.finish(problem.sizes);
}

int64_t threadsOf(const Schedule& schedule) {
  return schedule.strips * schedule.slice / schedule.channels;
}

Program depthwiseAndPool(const Problem& problem, const std::optional<TrailingSum>& pooling,
                         const Schedule& schedule) {
  const Stage& stage = problem.stage;
  const Conv& conv = convOf(stage);
  Builder b(stage,
            fmt::format("depthwise_{}x{}_pool_{}x{}", schedule.pixels, schedule.channels,
                        schedule.strips, schedule.slice),
            {static_cast<int>(threadsOf(schedule) / problem.target.warpThreads)});
  const Exprs strips = stripAxes(b, conv, schedule.pixels);
  const Exprs task = b.tasks({conv.batch.extent(), ceilDivide(conv.groups, schedule.slice)});
  const auto [s, c] = b.arange(schedule.strips, schedule.slice);
  const Point plane =
      Point().with(conv.batch, task[0]).at({conv.feature}, task[1] * schedule.slice + c);

  PlaneWriter writer(b, stage, pooling, s, c);
  b.loop(ceilDivide(countOf(strips), schedule.strips), [&, s = s, c = c](const Expr& round) {
    const Point place = plane.at(strips, round * schedule.strips + s);
    writer.write(convolveStrip(b, stage, schedule, place, strips.back(), {s, c}, readerOf(conv)));
  });
  writer.finish(plane);
  return b.finish(problem.sizes);
}

Work workOf(const Problem& problem, const Schedule& schedule) {
  const Conv& conv = convOf(problem.stage);
  const Window& last = conv.windows.back();
  const int64_t width = *last.tap.extent().integer();
  int64_t strips = divideUp(sizeOf({last.output}, problem.sizes), schedule.pixels);
  int64_t lines = lengthOf(conv.groupChannel);
  for (const Window& window : std::span(conv.windows).first(conv.windows.size() - 1)) {
    strips *= sizeOf({window.output}, problem.sizes);
    lines *= *window.tap.extent().integer();
  }
  const int64_t images = sizeOf({conv.batch}, problem.sizes);
  const bool pools = schedule.slice > 0;
  const int64_t warps = pools ? threadsOf(schedule) / 32 : 4;
  const int64_t blocks =
      pools ? images * divideUp(conv.groups, schedule.slice)
            : divideUp(images * strips * lengthOf(conv.feature) / schedule.channels, 128);
  const double bytes = bytesOf(problem.stage.operandType);
  const double loads =
      lines *
      (divideUp(width, columnsAtOnce(width)) * (schedule.pixels - 1) * last.stride + 2 * width);
  const double instructions = 60 + loads * (2 + schedule.channels) +
                              (lines * width + 8.0) * schedule.pixels * schedule.channels;
  // A warp's load takes the L1 cache a cycle for each line of 128 bytes that it touches, and a
  // narrow slice leaves the rest of each 64 bytes that it fetches unused.
  const double touched = std::max(
      {schedule.channels * bytes / 4, 1.0, pools ? 32.0 * schedule.channels / schedule.slice : 1});
  const double waste = pools ? std::max(64 / (schedule.slice * bytes), 1.0) : 1;
  return {.tasks = 1.0 * blocks,
          .warps = 1.0 * warps,
          .concurrency = std::max(16.0 / warps, 1.0),
          .steps = pools ? 1.0 * divideUp(strips, schedule.strips) : 1,
          .ahead = 1,
          .instructions = instructions * warps,
          .sharedBytes = loads * touched * 128 * warps,
          .fetchedBytes = warps * 32 * schedule.channels * schedule.pixels * bytes *
                          (1 + last.stride * last.stride) * waste,
          .epilogueInstructions = pools ? 40.0 * warps : 0};
}

bool suitsStrips(const Conv& conv) {
  // Bytes for the MMA unit may have one channel and one feature too.
  return conv.input.type() == conv.bias.type() && !conv.windows.empty() &&
         countOf(joined({conv.depth(), {conv.feature}})).integer().value_or(0) > 0;
}

}  // namespace

bool isUnrollableDepthwise(const Conv& conv) {
  const auto small = [](const Window& it) {
    return columnsAtOnce(lengthOf(it.tap)) == it.tap.extent();
  };
  return suitsStrips(conv) && conv.feature.extent() == conv.groups &&
         conv.groupChannel.extent() == 1 && std::ranges::all_of(conv.windows, small);
}

bool runsInStrips(const Problem& problem) {
  const Conv& conv = convOf(problem.stage);
  if (!suitsStrips(conv)) return false;
  // The narrowest tile of multiply-adds has 32 columns.
  const int64_t features = lengthOf(conv.feature) / conv.groups;
  const bool multiplyAdds = !usesMma(problem.target, problem.stage.operandType);
  return features <= 8 && (conv.groupChannel.extent() == 1 || (conv.groups > 1 && multiplyAdds));
}

Candidates depthwiseCandidates(const Problem& problem, const std::optional<TrailingSum>& pooling) {
  const Conv& conv = convOf(problem.stage);
  const bool pools = pooling.has_value();
  const int64_t strip = longestStripFor(sizeOf({conv.windows.back().output}, problem.sizes));
  std::vector<Schedule> schedules;
  for (const int64_t channels : {4, 2, 1}) {
    const int64_t neighbours = !pools && isPlanar(problem) ? 1 : lengthOf(conv.feature);
    if (neighbours % channels != 0 || (channels == 1 && neighbours % 2 == 0)) continue;
    for (const int64_t pixels : {strip, int64_t{4}, int64_t{2}}) {
      if (!pools) schedules.push_back({{channels, pixels}});
      for (int64_t slice = 8; pools && slice <= 128; slice *= 2) {
        for (const int64_t threads : {128, 256, 512}) {
          schedules.push_back({{channels, pixels}, slice, threads * channels / slice});
        }
      }
    }
  }
  std::vector<Rated<Schedule>> rated;
  for (const Schedule& schedule : schedules) rated.push_back({schedule, workOf(problem, schedule)});
  return fastestOf(problem, rated, [=](const Schedule& schedule) {
    return pools ? depthwiseAndPool(problem, pooling, schedule) : depthwise(problem, schedule);
  });
}

std::variant<Refusal, TrailingSum> poolingOf(const Stage& conv, const Stage& reductions,
                                             const Target& target) {
  if (!isHalfOnWarpgroups(conv, target))
    return Refusal{"it is tuned only for 16-bit values on a GPU with warpgroup MMA"};
  auto pooling = poolingAfter(conv, reductions);
  if (!pooling) return Refusal{"the reduction is not a sum of each plane"};
  // Measured on an H100.
  const Conv& anchor = convOf(conv);
  if (typicalCount({anchor.batch, anchor.feature}) < target.processors * 12.0 &&
      typicalCount(pixelAxesOf(anchor)) > 1024) {
    return Refusal{"a task pools whole planes, and these are too few and too large"};
  }
  return std::move(*pooling);
}

Verdict acceptDepthwiseAndPooling(const Kernel& kernel, const Target& target) {
  const std::vector<Stage>& stages = kernel.stages;
  if (stages.size() != 2 || !stages[0].is<Conv>() || !isUnrollableDepthwise(convOf(stages[0])) ||
      !stages[1].is<Reductions>()) {
    return {};
  }
  const auto pooling = poolingOf(stages[0], stages[1], target);
  if (const auto* refusal = std::get_if<Refusal>(&pooling)) return *refusal;
  return accepted(withoutOnChipOutputs(stages[0]), target, [pooling](const Problem& problem) {
    return depthwiseCandidates(problem, std::get<TrailingSum>(pooling));
  });
}

}  // namespace smalti::internal::codegen
