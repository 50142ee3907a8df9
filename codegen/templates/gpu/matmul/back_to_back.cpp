// Two matmuls back to back. A task takes a band of rows through the first matmul's columns, a
// chunk at a time, and each chunk, still in registers, is one step of the second matmul's sum. So
// the wide tensor between them is never read from memory, and is written only if others need it.

#include <algorithm>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/handover.h"
#include "codegen/templates/gpu/matmul/epilogue.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

struct Schedule {
  int64_t rows;
  int64_t chunk;    ///< Of the first matmul's columns
  int64_t columns;  ///< Of the second matmul
  bool persistent;
  int stages = 1;       ///< Of the first matmul's operands
  int chunkStages = 1;  ///< Of what is pipelined once for each chunk
};

/// The place in the first matmul's accumulator that gives the second its left operand at `k`. A
/// thread has pairs of columns, but must pass runs of four bytes.
Expr handedPlaceOf(const Stage& stage, const Expr& k) {
  if (bytesOf(stage.operandType) > 1) return k;
  return k / 16 * 16 + k / 2 % 2 * 8 + k / 4 % 4 * 2 + k % 2;
}

/// As [place of the column][k], both interleaved.
View packSecondWeights(Builder& b, const Stage& stage, const TrailingSum& second,
                       const Expr& depth) {
  const Expr places = ceilDivide(second.column.extent(), interleavedColumns) * interleavedColumns;
  const Exprs axes = b.newAxes({places, depth});
  const Point point = Point()
                          .at({second.column}, interleaved(axes[0]))
                          .at(second.summed, interleaved(handedPlaceOf(stage, axes[1])));
  return {b.pack(weightTypeOf(stage, second.weight), axes, point.orZero(second.weight)),
          0,
          {places, depth},
          {depth, 1}};
}

Program chain(const Problem& problem, const Gemm& gemm, const TrailingSum& second,
              const Schedule& schedule) {
  const Stage& stage = problem.stage;
  Builder b(
      stage,
      fmt::format("chain_{}x{}x{}_s{}_{}{}", schedule.rows, schedule.chunk, schedule.columns,
                  schedule.stages, schedule.chunkStages, schedule.persistent ? "_persistent" : ""),
      {.warps = static_cast<int>(schedule.rows / 16), .persistent = schedule.persistent});
  const Exprs task = b.tasks({ceilDivide(countOf(gemm.m), schedule.rows),
                              ceilDivide(second.column.extent(), schedule.columns)});
  const Expr firstRow = task[0] * schedule.rows;
  const Expr firstColumn = task[1] * schedule.columns;
  const auto [i, j] = b.arange(schedule.rows, schedule.chunk);
  const Expr n = b.arange(schedule.columns);
  const bool isBytes = bytesOf(stage.operandType) == 1;
  const Expr k = isBytes ? b.arange(schedule.chunk) : j;

  GemmBand band(b, problem, gemm, 0, firstRow, i);
  const Expr places = GemmBand::placesOf(problem, gemm);
  const Expr steps = GemmBand::stepsOf(problem, gemm);
  const Expr chunk = b.newAxis(ceilDivide(places, schedule.chunk));
  const Expr step = b.newAxis(chunk.extent() * steps);
  band.pipelineOperands(step, step % steps, step / steps * schedule.chunk, j, schedule.stages);
  const Expr weights = b.pipeline(
      weightTypeOf(stage, second.weight), n, k, chunk, schedule.chunkStages,
      Box{packSecondWeights(b, stage, second, places), {firstColumn, chunk * schedule.chunk}});
  const Expr load = pipelinableEpilogueLoad(stage, gemm, {second.element});
  const Expr pipelined = load.defined() ? band.pipelineEpilogue(load, chunk, chunk * schedule.chunk,
                                                                j, schedule.chunkStages)
                                        : Expr();

  const Point column = Point().at({second.column}, interleaved(firstColumn + n));
  const Expr totals = b.tile({i, n}, column.orZero(second.bias));
  b.loop(chunk.extent(), [&, i = i, j = j](const Expr& counter) {
    const Expr place = counter * schedule.chunk + j;
    const Expr sums = b.tile({i, j}, band.atColumn(place).orZero(gemm.bias));
    const Point inFirst = band.atColumn(place);
    // A quantised matmul's scales arrive while it runs.
    const Expr element = keepingColumnLoads(b, gemm, second.element, inFirst);
    mainLoop(b, band, {sums}, 0, steps);

    Point point = band.atResult(place).with(stage.result, sums);
    if (load.defined()) {
      b.advance(pipelined);
      point = point.with(load, substitute(pipelined, {j}, {interleaved(j)}));
    }
    // The weights of the padding are zeros, which no byte can spoil.
    const Expr handed =
        b.tile({i, j}, isBytes ? point(element) : where(inFirst.valid, point(element), 0));
    // Tasks that share a band compute the same chunks, and the first stores them.
    point = point.onlyIf(equal(task[1], 0));
    if (second.element != stage.result) point = point.with(second.element, handed);
    for (const Output& output : gemm.outputs) storeOutput(b, output, point);
    if (load.defined()) b.release(pipelined);

    b.advance(weights);
    b.dot(totals, withOperands(handed, {i, handedPlaceOf(stage, k)}), weights, k, boolean(true));
    b.waitForDots();
    b.release(weights);
  });

  const Point point = column.at(gemm.m, firstRow + i).with(second.result, totals);
  for (const Output& output : second.outputs) {
    b.store(output.buffer, point(output.offset),
            sharingColumnLoads(gemm, output.value, point, column), point.valid);
  }
  return b.finish(problem.sizes);
}

/// Prefetches as many chunks ahead as shared memory allows; false if that is too few.
bool fitStages(Schedule& schedule, const Problem& problem, const Gemm& gemm, const Expr& load) {
  const Stage& stage = problem.stage;
  const int64_t operandBytes = bytesOf(stage.operandType);
  const int64_t loadBytes = load.defined() ? bytesOf(stage.buffers[load.id()].type) : 0;
  const int64_t steps = *GemmBand::stepsOf(problem, gemm).integer();
  const int64_t chunks = divideUp(*GemmBand::placesOf(problem, gemm).integer(), schedule.chunk);
  const int64_t stepBytes =
      (schedule.rows + schedule.chunk) * tileKOf(problem, gemm) * operandBytes;
  const int64_t chunkBytes =
      (schedule.columns * operandBytes + schedule.rows * loadBytes) * schedule.chunk;
  const int64_t bytes = problem.target.sharedBytes / (schedule.persistent ? 1 : 2) - 4096;
  const int64_t useful = schedule.persistent ? 4 : std::min<int64_t>(chunks, 4);
  for (int64_t ahead = useful; ahead >= std::min<int64_t>(useful, 2); --ahead) {
    const int64_t stages = std::min((bytes - ahead * chunkBytes) / stepBytes, ahead * steps);
    if (stages < std::min<int64_t>(ahead * steps, ahead + 1)) continue;
    schedule.stages = static_cast<int>(std::min<int64_t>(stages, 12));
    schedule.chunkStages = static_cast<int>(ahead);
    return true;
  }
  return false;
}

Candidates candidatesOf(const Problem& problem, const Gemm& gemm, const TrailingSum& second) {
  const int64_t rows = sizeOf(gemm.m, problem.sizes);
  const int64_t places = *GemmBand::placesOf(problem, gemm).integer();
  const int64_t columns = roundUp(lengthOf(second.column), interleavedColumns);
  const bool fills = rows >= int64_t{problem.target.processors} * 128;

  std::vector<Schedule> schedules;
  const int64_t widest = roundUp(divideUp(columns, divideUp(columns, 256)), interleavedColumns);
  for (const int64_t chunk : {64, 128, 32}) {
    if (chunk >= places + 32 || (chunk == 32 && places > 32)) continue;
    for (const int64_t height : {192, 256, 128}) {
      const int64_t registers = chunk * 3 / 4 + widest / 2 + 24;
      if (fills && registers <= (height == 256 ? 96 : height == 192 ? 160 : 232)) {
        schedules.push_back({height, chunk, widest, true});
      }
    }
  }
  // Few rows: narrow tiles put more processors to work, though each repeats the first matmul.
  const int64_t chunk = std::min<int64_t>(places, 64);
  if (!fills && columns > 64) schedules.push_back({64, chunk, 64, false});
  if (!fills && columns > 32) schedules.push_back({64, chunk, 32, false});
  schedules.push_back({64, chunk, std::min<int64_t>(widest, 128), false});

  const Expr load = pipelinableEpilogueLoad(problem.stage, gemm, {second.element});
  Candidates found;
  for (Schedule schedule : schedules) {
    if (fitStages(schedule, problem, gemm, load))
      found.push_back([=] { return chain(problem, gemm, second, schedule); });
  }
  return found;
}

/// Every band of rows reads all the weights, so this pays where rows are many and weights few, or
/// where everything is so small that only launches count. The limits were measured on an H100.
bool isFaster(const Dense& first, const Dense& second, const Target& target) {
  // One task then does all of the first GEMM, in at most twelve steps, which take a launch's time.
  constexpr double oneTile = 64, mostDepthOfTask = 12 * 64;
  // The second accumulator then fits in registers beside the first, and each SM has a band or more,
  // for which the weights take about as long to fetch as the results that are no longer stored.
  constexpr double widestSecond = 192, rowsOfBand = 256, mostWeights = 300e3;
  const double rows = typicalCount(first.rows), middle = typicalCount(first.columns);
  const double last = typicalCount(second.columns);
  if (rows <= oneTile && middle <= oneTile && first.depth <= mostDepthOfTask) return true;
  return rows >= target.processors * rowsOfBand && last <= widestSecond && middle >= 2 * last &&
         middle * (first.depth + last) <= mostWeights;
}

}  // namespace

Verdict acceptBackToBack(const Kernel& kernel, const Target& target) {
  const std::vector<Stage>& stages = kernel.stages;
  if (stages.size() != 2 || !stages[1].is<Contract>() || !feeds(stages[0], stages[1])) return {};
  const auto before = asDense(stages[0]), after = asDense(stages[1]);
  if (!before || !after) return {};
  // Float8 sums would have to leave the tensor cores.
  const auto suits = [&](const Stage& it) {
    return usesWarpgroupMma(target, it.operandType) && !multipliesFloat8(it);
  };
  if (!std::ranges::all_of(stages, suits) || stages[1].operandType != stages[0].operandType) {
    return Refusal{"it needs warpgroup MMA, and one 16-bit or int8 type of operands"};
  }
  if (stages[0].is<Contract>() && withLeftAlongM({stages[0], target}, gemmOf({stages[0], target})))
    return Refusal{"the first reads its left operand along M"};
  const auto second = matmulAfter(stages[0], before->rows, before->columns, stages[1]);
  if (!second) return Refusal{"the second does not only sum the columns of the first"};
  if (const auto* conv = std::get_if<Conv>(&stages[0].anchor);
      conv && !conv->windows.empty() && conv->windows.back().stride == 1 &&
      conv->windows.back().tap.extent() != 1 && typicalCount(before->rows) > target.processors)
    return Refusal{"the convolution is faster alone, where its taps share a halo"};
  if (!isFaster(*before, *after, target))
    return Refusal{"each band of rows would read too many weights for what it saves"};
  return accepted(withoutOnChipOutputs(stages[0]), target, [second](const Problem& problem) {
    return candidatesOf(problem, gemmOf(problem), *second);
  });
}

}  // namespace smalti::internal::codegen
