// The tilings that a matmul may take, and the model that ranks them.

#include "codegen/templates/gpu/matmul/tiling.h"

#include <algorithm>
#include <cmath>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/matmul/epilogue.h"

namespace smalti::internal::codegen {

Sizes sizesOf(const Problem& problem, const Gemm& gemm) {
  const auto size = [&](const Exprs& axes) { return sizeOf(axes, problem.sizes); };
  const int64_t depth = tileKOf(problem, gemm);
  const int64_t matmuls = 1 + std::ssize(gemm.twins);
  Sizes sizes{size(gemm.batch),
              size(gemm.rows),
              mostOf(GemmBand::placesOf(problem, gemm), problem.sizes) * matmuls,
              size(gemm.taps) * divideUp(size(gemm.depth), depth),
              depth,
              GemmBand::stepsOf(problem, gemm).integer().value_or(0) > 0};
  const Exprs values = valuesOf(gemm.outputs);
  sizes.rowSums = roundUp(std::ssize(gemm.rowSums), 2);
  sizes.pipelinable = pipelinableEpilogueLoad(problem.stage, gemm, values).defined();
  for (const Output& output : gemm.outputs) {
    if (!containsAny(output.offset, gemm.columns)) continue;
    sizes.epilogueBytes += bytesOf(problem.stage.buffers[output.buffer].type);
  }
  Exprs results = {problem.stage.result};
  for (const Twin& twin : gemm.twins) results.push_back(twin.result);
  forEachNode(values, [&](const Expr& node) {
    if (node.op() == Op::Load && containsAny(node, gemm.rows) && containsAny(node, gemm.columns)) {
      sizes.epilogueBytes += bytesOf(problem.stage.buffers[node.id()].type);
    }
    if (isFloat(node.type()) && node.op() >= Op::Add &&
        (containsAny(node, results) || containsAny(node, gemm.columns))) {
      sizes.epilogueOperations += node.op() >= Op::Sqrt ? 6 : 1;
    }
  });
  sizes.epilogueBytes /= matmuls;
  sizes.epilogueOperations /= matmuls;
  sizes.matmuls = matmuls;
  return sizes;
}

bool suitsTwins(const Sizes& sizes, const Tiling& tiling) {
  const int64_t width = tiling.columns / sizes.matmuls;
  return sizes.matmuls == 1 ||
         (tiling.splitK == 1 && (width == 16 || width % interleavedColumns == 0));
}

int64_t tasksOf(const Sizes& sizes, const Tiling& tiling) {
  return sizes.batch * divideUp(sizes.rows, tiling.rows * tiling.stack) *
         divideUp(sizes.columns, tiling.columns);
}

double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, 4);
  return std::pow(sum, 0.25);
}

namespace {

constexpr int mostStages = 12;
constexpr double longestSharedCycles = 8000;

/// In clock cycles. The constants are a least-squares fit to `--tune-log` timings on an H100.
double estimate(const Target& target, const Sizes& sizes, const Tiling& tiling) {
  const double rows = tiling.rows, columns = tiling.columns, depth = sizes.tileK;
  const int64_t blocks = tasksOf(sizes, tiling) * tiling.splitK * tiling.stack;
  // Large clusters leave some processors of each group unused.
  const int64_t resident =
      tiling.splitK > 2 ? divideUp(target.processors * 10, 11) : target.processors;
  const double waves = divideUp(blocks, resident);

  const double multiply = rows / 64 * depth / 16 * std::max(columns / 2, 16 + columns / 4) *
                          (tiling.stack > 1 ? 1.07 : 1);
  const double lines = rows + columns * (tiling.stack > 1 ? 0.73 : 1);
  const int64_t steps = sizes.steps / tiling.splitK;
  // A long sum runs no faster than its stages can be refilled.
  const double refill = tiling.stages > 1 && steps > 3 * tiling.stages ? 1100.0 / tiling.stages : 0;
  const double main = steps * overlapped({multiply, lines * 0.8, 180, refill});
  const double bytes = sizes.epilogueBytes - (tiling.pipelinesEpilogue ? 0.5 : 0);
  const double epilogue =
      rows * columns / tiling.splitK * (bytes / 24 + (2 + sizes.epilogueOperations) / 250);
  const double exchange =
      tiling.splitK > 1 ? 270 + rows * columns * (1 - 1.0 / tiling.splitK) / 4 : 0;
  const double busy = tiling.consumers == 1
                          ? waves * (main + epilogue + exchange)
                          : (waves - 1) * overlapped({main, (main + epilogue) / tiling.consumers}) +
                                main + epilogue;
  const double cacheBytesPerCycle = 48.0 * target.processors;
  return overlapped({busy, blocks * steps * lines * depth * 2 / cacheBytesPerCycle});
}

/// Gives a tiling as many stages as fit in `bytes` and are of use; false if too few fit.
bool fitStages(Tiling& tiling, const Sizes& sizes, int64_t bytes) {
  const int64_t stageBytes = (tiling.rows + tiling.columns) * sizes.tileK * 2;
  const int64_t inbox =
      (tiling.rows * tiling.columns * 4 / tiling.splitK + tiling.rows * sizes.rowSums * 16) *
      (tiling.splitK - 1);
  const int64_t epilogue = tiling.pipelinesEpilogue
                               ? tiling.rows * tiling.columns * 2 * std::max(tiling.consumers, 2)
                               : 0;
  const int64_t useful =
      tiling.persistent || !sizes.fixedSteps ? mostStages : sizes.steps / tiling.splitK;
  const int64_t fitting = (bytes - inbox - epilogue - 2048) / stageBytes;
  tiling.stages = static_cast<int>(std::min({fitting, useful, int64_t{mostStages}}));
  return tiling.stages >= std::min<int64_t>(useful, 3);
}

bool suits(const Sizes& sizes, const Tiling& tiling) {
  return suitsTwins(sizes, tiling) && (tiling.rows == 64 || tiling.rows < sizes.rows + 64) &&
         tiling.columns < roundUp(sizes.columns, 32) + 32;
}

/// One tile for each block: small matmuls, whose time is latency.
void addSingleWave(const Target& target, const Sizes& sizes, std::vector<Tiling>& found) {
  for (const int64_t rows : {64, 128}) {
    for (const int64_t columns : {16, 32, 48, 64, 96, 128, 192, 256}) {
      for (const int splitK : {1, 2, 3, 4, 6, 8}) {
        Tiling tiling{rows, columns, static_cast<int>(rows / 16), 1, false, splitK};
        const bool divides = sizes.fixedSteps && sizes.steps % splitK == 0 &&
                             columns % (8 * splitK) == 0 && splitK <= target.largestCluster;
        const int64_t most = (splitK > 1 ? 1 : 2) * target.processors;
        if ((splitK > 1 && !divides) || tasksOf(sizes, tiling) * splitK > most) continue;
        // With half the shared memory the next kernel can start beside this one. But two blocks of
        // this one may then share a processor while another idles, which a long kernel cannot
        // afford.
        const bool shares = estimate(target, sizes, tiling) < longestSharedCycles;
        if (suits(sizes, tiling) && ((shares && fitStages(tiling, sizes, target.sharedBytes / 2)) ||
                                     fitStages(tiling, sizes, target.sharedBytes))) {
          found.push_back(tiling);
        }
      }
    }
  }
}

void addPersistent(const Target& target, const Sizes& sizes, std::vector<Tiling>& found) {
  // With one consumer the MMA unit idles during the epilogue; with more, tiles must be smaller.
  constexpr Tiling shapes[] = {
      {128, 256, 8, 1},  {128, 192, 8, 1}, {256, 128, 8, 1}, {256, 160, 8, 1}, {256, 96, 8, 1},
      {192, 128, 12, 1}, {128, 192, 4, 2}, {128, 160, 4, 2}, {128, 128, 4, 2}, {128, 96, 4, 2},
      {128, 64, 4, 2},   {64, 256, 4, 2},  {64, 128, 4, 2},  {256, 64, 4, 2},  {256, 32, 4, 2},
      {128, 96, 4, 3},   {128, 64, 4, 3},  {64, 128, 4, 3},  {128, 32, 4, 3},  {64, 64, 4, 3}};
  for (Tiling tiling : shapes) {
    tiling.persistent = true;
    if (!suits(sizes, tiling) || !fitStages(tiling, sizes, target.sharedBytes)) continue;
    if (tasksOf(sizes, tiling) <= target.processors && !found.empty()) continue;
    found.push_back(tiling);
    if (Tiling pipelined = tiling; sizes.pipelinable) {
      pipelined.pipelinesEpilogue = true;
      if (fitStages(pipelined, sizes, target.sharedBytes)) found.push_back(pipelined);
    }
    tiling.stack = 2;
    if (sizes.steps >= 8 && target.largestCluster >= 2) found.push_back(tiling);
  }
}

}  // namespace

std::vector<Tiling> tilingsOf(const Problem& problem, const Gemm& gemm) {
  const Target& target = problem.target;
  const ElementType type = problem.stage.operandType;
  const bool tensorFloats = type == ElementType::Float32 && target.hasWarpgroupTf32() &&
                            isCopiedAlongK(problem.stage, gemm);
  if (!tensorFloats && !usesWarpgroupMma(target, type)) return warpTilingsOf(problem, gemm);
  const Feed feed = feedOf(problem.stage, gemm);
  Sizes sizes = sizesOf(problem, gemm);
  // To the MMA unit and TMA, any two bytes are as one 16-bit number.
  sizes.tileK = sizes.tileK * bytesOf(type) / 2;
  sizes.pipelinable &= !tensorFloats;  // A copy would round it
  std::vector<Tiling> found;
  if (feed == Feed::Computed) {
    const int64_t columns = std::min<int64_t>(roundUp(sizes.columns, 32), 128);
    return {{.rows = 64, .columns = columns, .stages = 2},
            {.rows = 128, .columns = columns, .warps = 8, .stages = 2}};
  }
  addSingleWave(target, sizes, found);
  addPersistent(target, sizes, found);
  if (feed == Feed::Scaled) {
    // The left operand needs registers too.
    std::erase_if(found, [](const Tiling& tiling) {
      return tiling.rows * (tiling.columns + 64) / tiling.warps >
             (tiling.consumers == 3 ? 3072 : 5120);
    });
  }
  if (promotesSums(problem, gemm)) {
    // A consumer that waits for every step would leave the MMA unit idle during its turn. The
    // warpgroups of one consumer fill each other's gaps.
    std::erase_if(found, [](const Tiling& tiling) {
      const int64_t sums = tiling.rows * tiling.columns / (tiling.warps * 32);
      return tiling.consumers > 1 || sums > (tiling.warps > 8 ? 64 : 96);
    });
  }
  if (found.empty()) found.push_back({.rows = 64, .columns = 32, .stages = 4});
  std::stable_sort(found.begin(), found.end(), [&](const Tiling& left, const Tiling& right) {
    return estimate(target, sizes, left) < estimate(target, sizes, right);
  });
  found.resize(std::min(found.size(), shortList));
  for (Tiling& tiling : found) tiling.tensorFloatGroups = tensorFloats;
  return found;
}

}  // namespace smalti::internal::codegen
