// The tilings of a GEMM on warpgroups, and what all tilings share.

#include "codegen/templates/gpu/matmul/tiling.h"

#include <algorithm>
#include <cmath>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/matmul/column_sums.h"
#include "codegen/templates/gpu/matmul/epilogue.h"
#include "codegen/tile/split_products.h"

namespace smalti::internal::codegen {

Sizes sizesOf(const Problem& problem, const Gemm& gemm) {
  const auto size = [&](const Exprs& axes) { return sizeOf(axes, problem.sizes); };
  const int64_t depth = tileKOf(problem, gemm);
  const int64_t matmuls = 1 + std::ssize(gemm.twins);
  Sizes sizes{size(gemm.batch),
              size(gemm.m),
              mostOf(GemmBand::placesOf(problem, gemm), problem.sizes) * matmuls,
              size(gemm.taps) * divideUp(size(gemm.k), depth),
              depth,
              depth * bytesOf(problem.stage.operandType),
              GemmBand::stepsOf(problem, gemm).integer().value_or(0) > 0};
  const Exprs values = mapped(gemm.outputs, &Output::value);
  sizes.rowSums = roundUp(std::ssize(gemm.rowSums), 2);
  sizes.pipelinable = pipelinableEpilogueLoad(problem.stage, gemm, values).defined();
  for (const Output& output : gemm.outputs) {
    if (!containsAny(output.offset, gemm.n)) continue;
    sizes.epilogueBytes += bytesOf(problem.stage.buffers[output.buffer].type);
  }
  Exprs results = {problem.stage.result};
  for (const Twin& twin : gemm.twins) results.push_back(twin.result);
  forEachNode(values, [&](const Expr& node) {
    if (node.op() == Op::Load) {
      const Buffer& buffer = problem.stage.buffers[node.id()];
      const bool ofRow = containsAny(node, gemm.m), ofColumn = containsAny(node, gemm.n);
      ++(!ofRow ? sizes.columnLoads : ofColumn ? sizes.elementLoads : sizes.rowLoads);
      if (ofRow && ofColumn && !buffer.constant) sizes.epilogueBytes += bytesOf(buffer.type);
    }
    if (isFloat(node.type()) && node.op() >= Op::Add &&
        (containsAny(node, results) || containsAny(node, gemm.n))) {
      sizes.epilogueOperations += node.op() >= Op::Sqrt ? 6 : 1;
    }
  });
  sizes.epilogueBytes /= matmuls;
  sizes.epilogueOperations /= matmuls;
  sizes.matmuls = matmuls;
  sizes.halo = gemm.halo;
  sizes.slides = gemm.slides();
  sizes.sumsColumns = gemm.columnSums.has_value();
  sizes.split = gemm.split;
  sizes.promotes = promotesSums(problem, gemm);
  if (gemm.split != Split::None) {
    (splitsRightTiles(problem.stage, gemm) ? sizes.madeSize : sizes.rightSize) =
        formatOf(gemm.split).bytes() / 4.0;
  }
  sizes.gathersLeft = gathersLeft(problem.stage, gemm);
  sizes.gathersRight = gathersRight(problem.stage, gemm);
  // On an H100 a pixel of 32 bytes takes two cycles, or 3 to 8 if it is padded to that.
  if (gemm.image && sizes.stepBytes == 32) sizes.lineCost = size(gemm.k) < depth ? 8 : 4;
  if (sizes.sumsColumns) sizes.epilogueOperations += 3.0 * (1 + gemm.columnSums->outputs.size());
  return sizes;
}

bool suitsTwins(const Sizes& sizes, const Tiling& tiling) {
  const int64_t width = tiling.n / sizes.matmuls;
  return sizes.matmuls == 1 ||
         (tiling.splitK == 1 && (width == 16 || width % interleavedColumns == 0));
}

int64_t tasksOf(const Sizes& sizes, const Tiling& tiling) {
  return sizes.batch * divideUp(sizes.m, tiling.m * tiling.multicast) * divideUp(sizes.n, tiling.n);
}

Work commonWorkOf(const Problem& problem, const Sizes& sizes, const Tiling& tiling) {
  const double results = 1.0 * tiling.m * tiling.n / tiling.splitK;
  const int64_t steps = divideUp(sizes.steps, tiling.splitK);
  // A thread that lacks a whole group of interleaved columns stores fewer bytes at a time.
  const bool narrow = usesMma(problem.target, problem.stage.operandType) &&
                      tiling.n / tiling.splitK % interleavedColumns != 0;
  return {.tasks = 1.0 * tasksOf(sizes, tiling) * tiling.splitK * tiling.multicast,
          .warps = tiling.warps * problem.target.warpThreads / 32.0,
          .persistent = 1.0 * tiling.persistent,
          .steps = 1.0 * steps,
          .ahead = aheadOf(tiling.stages, steps, tiling.persistent),
          // Multicast saves much less than the half of the weights that it no longer fetches.
          .fetchedBytes = (sizes.fetchedRows(tiling.m) +
                           tiling.n * sizes.rightSize * (tiling.multicast > 1 ? 0.84 : 1)) *
                          sizes.stepBytes,
          .epilogueInstructions = results * (2 + sizes.epilogueOperations) / 32,
          .epilogueBytes = results * (sizes.epilogueBytes - (tiling.pipelinesEpilogue ? 0.5 : 0)) *
                           (narrow ? 1.3 : 1),
          .exchangedBytes = results * (tiling.splitK - 1) * bytesOf(problem.stage.result.type())};
}

int64_t panelsOf(const Problem& problem, const Sizes& sizes, const Tiling& tiling, int64_t tiles) {
  // Tasks that all run at once have no order, and a last panel that is not full would add some.
  if (tasksOf(sizes, tiling) * tiling.splitK <= int64_t{2} * problem.target.processors) return 1;
  const int64_t fewest =
      std::ceil(sizes.rightSize * sizes.n * sizes.steps * sizes.stepBytes / cachedBytes);
  for (int64_t panels = fewest; panels <= 2 * fewest; ++panels) {
    if (tiles % panels == 0) return panels;
  }
  return std::min(fewest, tiles);
}

namespace {

constexpr int mostStages = 12;
constexpr double longestSharedCycles = 9500;

Work workOf(const Problem& problem, const Sizes& sizes, const Tiling& tiling, Feed feed) {
  Work work = commonWorkOf(problem, sizes, tiling);
  work.concurrency = tiling.consumers;
  work.cluster = tiling.splitK * tiling.multicast;
  work.warpgroupMma = 1.0 * tiling.m * tiling.n * sizes.stepBytes;
  // Bytes must be dequantised too.
  const int scaling = feed != Feed::Scaled ? 0 : sizes.stepBytes == sizes.tileK ? 8 : 2;
  work.instructions = tiling.m * sizes.tileK * (4 * sizes.rowSums + scaling) / 32.0;
  // Each MMA reads the right operand again.
  work.sharedBytes =
      (tiling.m * (sizes.rowSums > 0 ? 2.0 : 1.0) + 1.0 * tiling.n * tiling.m / warpgroupM) *
      sizes.stepBytes;
  if (feed == Feed::Computed) {
    work.gathers =
        1.0 * (tiling.m * sizes.gathersLeft + tiling.n * sizes.gathersRight) * sizes.tileK;
    work.concurrency = residentBlocks(problem.target, int64_t{32} * tiling.warps, 80 + tiling.n / 2,
                                      2 * (tiling.m + tiling.n) * sizes.stepBytes);
  }
  int pieces = 1;
  if (sizes.promotes) work.instructions += tiling.m * tiling.n / 32.0;
  if (sizes.split != Split::None) {
    const SplitFormat& format = formatOf(sizes.split);
    const int64_t made = sizes.madeSize > 0 ? tiling.n : 0;
    if (made == 0) pieces = format.pieces;
    work.warpgroupMma *= 3;
    work.sharedBytes +=
        (2.0 * tiling.n * tiling.m / warpgroupM + made * (2 + sizes.madeSize)) * sizes.stepBytes;
    work.instructions += (tiling.m + made) * (2 + format.instructions()) * sizes.tileK / 32.0;
  }
  work.tmaLines =
      sizes.fetchedRows(tiling.m) * sizes.lineCost + 1.0 * tiling.n * pieces / tiling.multicast;
  return work;
}

/// Gives a tiling as many stages as fit in `bytes` and are of use; false if too few fit.
bool fitStages(Tiling& tiling, const Sizes& sizes, int64_t bytes) {
  const int64_t inbox = (tiling.m * tiling.n * 4 / tiling.splitK + tiling.m * sizes.rowSums * 16) *
                        (tiling.splitK - 1);
  const int64_t epilogue =
      tiling.pipelinesEpilogue ? tiling.m * tiling.n * 2 * std::max(tiling.consumers, 2) : 0;
  // Warps pass each other the sums of their columns.
  const int64_t exchange = sizes.sumsColumns ? tiling.n * tiling.warps * tiling.consumers * 16 : 0;
  const int64_t useful =
      tiling.persistent || !sizes.fixedSteps ? mostStages : divideUp(sizes.steps, tiling.splitK);
  const auto fits = [&](int stages) {
    const int64_t rows = leftStagesOf(stages, sizes.slides) * (tiling.m + roundUp(sizes.halo, 8));
    return (rows + tiling.n * (stages * sizes.rightSize + 2 * sizes.madeSize)) * sizes.stepBytes <=
           bytes - inbox - epilogue - exchange - 2048;
  };
  tiling.stages = static_cast<int>(std::min<int64_t>(useful, mostStages));
  while (tiling.stages > 0 && !fits(tiling.stages)) --tiling.stages;
  return tiling.stages >= std::min<int64_t>(useful, 3);
}

bool suits(const Sizes& sizes, const Tiling& tiling) {
  // A thread holds the sums of its columns beside its results, and about 70 other registers. With
  // more than eight warps it has 160 in all, and else 232.
  const int64_t registers = tiling.m * tiling.n / (tiling.warps * 32) + tiling.n / 4;
  const int64_t most = tiling.warps * tiling.consumers > 8 ? 88 : 160;
  if (sizes.sumsColumns && (tiling.m < fewestSummedRows || registers > most)) return false;
  // The epilogue works on eight columns of a thread's rows at a time. The largest tiles leave it 24
  // registers for what it loads.
  const int64_t rows = tiling.m / (tiling.warps * 8), sums = rows * tiling.n / 4;
  const int64_t loaded =
      8 * (sizes.columnLoads + std::min(sizes.elementLoads, 1)) + rows * sizes.rowLoads;
  if (sums >= 192 && loaded > 24) return false;
  return suitsTwins(sizes, tiling) && (tiling.m == 64 || tiling.m < sizes.m + 64) &&
         tiling.n < roundUp(sizes.n, 32) + 32;
}

bool suitsSplit(const Target& target, const Sizes& sizes, const Tiling& tiling) {
  return tiling.splitK == 1 ||
         (sizes.halo == 0 &&
          tiling.splitK <= std::min<int64_t>(sizes.steps, target.largestCluster) &&
          tiling.n % (int64_t{8} * tiling.splitK) == 0);
}

/// A block that computes its tiles waits for memory at every step, so an SM needs several blocks.
void addComputed(const Target& target, const Sizes& sizes, int64_t columns,
                 std::vector<Tiling>& found) {
  for (const int64_t rows : {64, 128}) {
    if (sizes.sumsColumns && rows < fewestSummedRows) continue;
    for (const int splitK : {1, 2, 4}) {
      const Tiling tiling{rows, columns, static_cast<int>(rows / 16), 1, false, splitK, 1, 2};
      if (splitK == 1 || (suitsSplit(target, sizes, tiling) && suits(sizes, tiling) &&
                          tasksOf(sizes, tiling) * splitK <= int64_t{8} * target.processors)) {
        found.push_back(tiling);
      }
    }
  }
}

/// One tile for each block: small matmuls, whose time is latency.
void addSingleWave(const Problem& problem, const Sizes& sizes, std::vector<Tiling>& found) {
  const Target& target = problem.target;
  for (const int64_t rows : {64, 128}) {
    for (const int64_t columns : {16, 32, 48, 64, 96, 128, 192, 256}) {
      for (const int splitK : {1, 2, 3, 4, 6, 8}) {
        Tiling tiling{rows, columns, static_cast<int>(rows / 16), 1, false, splitK};
        const int64_t most = (splitK > 1 ? 1 : 2) * target.processors;
        if (!suitsSplit(target, sizes, tiling) || tasksOf(sizes, tiling) * splitK > most) continue;
        // With half the shared memory the next kernel can start beside this one. But two blocks of
        // this one may then share a processor while another idles, which a long kernel cannot
        // afford.
        tiling.stages = mostStages;
        const bool shares = cyclesOf(workOf(problem, sizes, tiling, Feed::Copied),
                                     target.processors) < longestSharedCycles;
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
  // Sums that are promoted take two sets of registers, and split products their left operands too.
  constexpr Tiling promotedShapes[] = {{128, 128, 8}, {128, 96, 8},  {128, 64, 8},  {256, 32, 8},
                                       {128, 32, 8},  {192, 64, 12}, {192, 96, 12}, {192, 32, 12}};
  std::vector<Tiling> all;
  if (sizes.split == Split::None) all.assign(std::begin(shapes), std::end(shapes));
  if (sizes.promotes) all.insert(all.end(), std::begin(promotedShapes), std::end(promotedShapes));
  for (Tiling tiling : all) {
    tiling.persistent = true;
    if (!suits(sizes, tiling) || !fitStages(tiling, sizes, target.sharedBytes)) continue;
    if (tasksOf(sizes, tiling) <= target.processors && !found.empty()) continue;
    found.push_back(tiling);
    if (Tiling pipelined = tiling; sizes.pipelinable) {
      pipelined.pipelinesEpilogue = true;
      if (fitStages(pipelined, sizes, target.sharedBytes)) found.push_back(pipelined);
    }
    tiling.multicast = 2;
    if (sizes.steps >= 8 && target.largestCluster >= 2) found.push_back(tiling);
  }
}

}  // namespace

std::vector<Rated<Tiling>> tilingsOf(const Problem& problem, const Gemm& gemm) {
  const Target& target = problem.target;
  const ElementType type = problem.stage.operandType;
  const Feed feed = feedOf(problem.stage, gemm);
  // TMA would round a load before it is scaled.
  const bool tensorFloats =
      type == ElementType::Float32 && target.hasWarpgroupTf32() &&
      (gemm.split != Split::None || (feed != Feed::Scaled && isRightAlongK(problem.stage, gemm)));
  if (!tensorFloats && !usesWarpgroupMma(target, type)) return warpTilingsOf(problem, gemm);
  Sizes sizes = sizesOf(problem, gemm);
  sizes.pipelinable &= !tensorFloats;  // A copy would round it
  std::vector<Tiling> found;
  if (feed == Feed::Computed) {
    const int64_t widest = std::min<int64_t>(roundUp(sizes.n, 32), 128);
    addComputed(target, sizes, widest, found);
    // Narrower tiles share out the gathering of the right operand.
    for (const int64_t columns : {64, 32}) {
      if (sizes.gathersRight && columns < widest) addComputed(target, sizes, columns, found);
    }
  } else {
    addSingleWave(problem, sizes, found);
    if (target.tma) addPersistent(target, sizes, found);
  }
  if (feed == Feed::Scaled) {
    // The left operand needs registers too.
    std::erase_if(found, [](const Tiling& tiling) {
      return tiling.m * (tiling.n + 64) / tiling.warps > (tiling.consumers == 3 ? 3072 : 5120);
    });
  }
  if (sizes.promotes && feed != Feed::Computed) {
    // A consumer that waits for every step would leave the MMA unit idle during its turn. The
    // warpgroups of one consumer fill each other's gaps.
    std::erase_if(found, [&](const Tiling& tiling) {
      const int64_t sums = tiling.m * tiling.n / (tiling.warps * 32);
      const int64_t most =
          sizes.split != Split::None ? (tiling.warps > 8 ? 48 : 64) : (tiling.warps > 8 ? 64 : 96);
      return tiling.consumers > 1 || sums > most;
    });
  }
  if (found.empty())
    found.push_back({.m = sizes.sumsColumns ? fewestSummedRows : 64, .n = 32, .stages = 4});
  std::vector<Rated<Tiling>> rated;
  // Warps fetch the tiles that they gather a step ahead.
  if (tensorFloats && gemm.split == Split::None && feed == Feed::Computed)
    rated = warpTilingsOf(problem, gemm);
  for (Tiling& tiling : found) {
    tiling.tensorFloatGroups = tensorFloats;
    rated.push_back({tiling, workOf(problem, sizes, tiling, feed)});
  }
  return rated;
}

}  // namespace smalti::internal::codegen
