// The tilings of a GEMM whose threads fetch their own operands, and multiply with warp-level MMAs
// or with multiply-adds. Several blocks on an SM hide each other's waits and epilogues, and a small
// GEMM gets more warps by split-K.

#include <algorithm>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/matmul/tiling.h"

namespace smalti::internal::codegen {
namespace {

constexpr int mostStages = 8;
constexpr int64_t shallowestSplit = 128;
constexpr int64_t threadRegisters = 255;

struct TileShape {
  int64_t m, n;
  int warps;
};

constexpr TileShape matrixShapes[] = {
    {128, 256, 8}, {256, 128, 8}, {128, 128, 4}, {128, 128, 8}, {256, 64, 4}, {128, 96, 4},
    {128, 64, 4},  {64, 128, 4},  {64, 96, 4},   {128, 32, 4},  {64, 64, 4},  {64, 64, 2},
    {64, 32, 4},   {64, 32, 2},   {32, 64, 4},   {32, 64, 2},   {32, 64, 1},  {32, 32, 2},
    {32, 32, 1},   {16, 64, 1},   {16, 32, 1},   {16, 16, 1}};

/// In warps of 32 threads.
constexpr TileShape multiplyAddShapes[] = {{128, 128, 4}, {128, 128, 8}, {64, 128, 4}, {128, 64, 8},
                                           {64, 64, 4},   {128, 32, 8},  {32, 128, 4}, {16, 128, 4},
                                           {32, 64, 2},   {32, 64, 4},   {32, 32, 2},  {16, 64, 2},
                                           {16, 32, 4},   {16, 32, 2}};

class WarpGemm {
 public:
  WarpGemm(const Problem& problem, const Gemm& gemm)
      : problem_(problem),
        isConv_(!gemm.taps.empty()),
        target_(problem.target),
        type_(problem.stage.operandType),
        instruction_(mmaInstructionOf(target_, type_)),
        sizes_(sizesOf(problem, gemm)),
        feed_(feedOf(problem.stage, gemm)),
        copied_(target_.asynchronousCopies && feed_ != Feed::Computed),
        sumBytes_(bytesOf(problem.stage.result.type())) {}

  /// With the number of stages that suits it best, if the target can run it at all.
  std::optional<Tiling> complete(const TileShape& shape, int splitK) const {
    Tiling tiling{shape.m, shape.n, shape.warps, 1, false, splitK};
    if (!instruction_) tiling.warps = shape.warps * 32 / target_.warpThreads;
    if (!isLegal(tiling)) return std::nullopt;
    const int64_t steps = sizes_.fixedSteps ? sizes_.steps / splitK : mostStages;
    std::optional<Tiling> best;
    // Asynchronous copies need a stage to land in while another is read.
    for (tiling.stages = copied_ && steps > 1 ? 2 : 1;
         tiling.stages <= std::min<int64_t>(steps, copied_ ? mostStages : 2); ++tiling.stages) {
      if (blocksOnSm(tiling) > 0 && (!best || estimate(tiling) <= estimate(*best))) best = tiling;
    }
    return best;
  }

  Work workOf(const Tiling& tiling) const {
    Work work = commonWorkOf(problem_, sizes_, tiling);
    work.concurrency = std::max<int64_t>(blocksOnSm(tiling), 1) * ranksInBlock(tiling);
    work.cluster = 1.0 * tiling.splitK / ranksInBlock(tiling);
    work.copiedBytes = work.fetchedBytes;
    work.gathers = feed_ == Feed::Computed ? 1.0 * tiling.m * sizes_.tileK
                                           : isConv_ * tiling.m * sizes_.stepBytes / 16.0;
    const auto [high, wide] = warpTileOf(tiling);
    const double read =
        1.0 * (instruction_ ? tiling.warps : threadsOf(tiling)) * (high + wide) * sizes_.stepBytes;
    work.sharedBytes = read + work.fetchedBytes;
    work.warpMma = instruction_ ? 1.0 * tiling.m * tiling.n * sizes_.stepBytes : 0;
    // A warp loads 512 bytes at a time. An MMA is 16x8x16, of two bytes.
    work.instructions = read / 512 + (instruction_ ? work.warpMma / 4096
                                                   : tiling.m * tiling.n * sizes_.tileK / 32.0);
    return work;
  }

 private:
  double estimate(const Tiling& tiling) const {
    return cyclesOf(workOf(tiling), target_.processors);
  }
  int64_t threadsOf(const Tiling& tiling) const { return tiling.warps * target_.warpThreads; }
  int64_t sumsOf(const Tiling& tiling) const { return tiling.m * tiling.n / threadsOf(tiling); }
  int ranksInBlock(const Tiling& tiling) const {
    return tiling.splitK > target_.largestCluster ? tiling.splitK : 1;
  }

  /// The rows and columns that a warp loads at each depth; for multiply-adds, that a thread does.
  std::pair<int64_t, int64_t> warpTileOf(const Tiling& tiling) const {
    if (!instruction_) return {tiling.m * 16 / threadsOf(tiling), tiling.n / 16};
    const int across =
        tiling.splitK > 1 ? 1 : columnWarpsOf(*instruction_, tiling.m, tiling.n, tiling.warps);
    return {tiling.m * across / tiling.warps, tiling.n / across};
  }

  /// For each thread, roughly.
  int64_t registersOf(const Tiling& tiling) const {
    const auto [high, wide] = warpTileOf(tiling);
    const int64_t sums = tiling.m * tiling.n * std::max(sumBytes_, 4) / 4 / threadsOf(tiling);
    const int64_t staged =
        (tiling.m + tiling.n) * sizes_.tileK * bytesOf(type_) / 4 / threadsOf(tiling);
    int64_t operands = (high + wide / 4) * sumBytes_;
    if (instruction_) {
      operands = (high + wide) * (instruction_->repeatsOperands ? 32 : 16) / target_.warpThreads;
      if (feed_ == Feed::Scaled) operands += high * sizes_.tileK / target_.warpThreads;
    }
    return 24 + sums + operands +
           (copied_ ? staged / 3 : staged * (feed_ == Feed::Computed ? 4 : 2));
  }

  int64_t blocksOnSm(const Tiling& tiling) const {
    const auto stageBytes = [&](int64_t lines) {
      const int64_t bytes = lines * sizes_.tileK * bytesOf(type_);
      // Without an MMA unit, the rows are padded, whichever way they run.
      return instruction_ ? bytes : bytes + std::max(lines, sizes_.tileK) * bufferAlignment;
    };
    int64_t bytes = tiling.stages * (stageBytes(tiling.m) + stageBytes(tiling.n));
    if (!instruction_) bytes += 256;
    if (tiling.splitK > 1) bytes += tiling.m * tiling.n * sumBytes_ + 128;
    if (!instruction_ && feed_ == Feed::Scaled) bytes += tiling.m * (sizes_.tileK + 4) * sumBytes_;
    return residentBlocks(target_, threadsOf(tiling) * ranksInBlock(tiling), registersOf(tiling),
                          bytes * ranksInBlock(tiling));
  }

  bool isLegal(const Tiling& tiling) const {
    if (!suitsTwins(sizes_, tiling)) return false;
    if (threadsOf(tiling) * ranksInBlock(tiling) > target_.largestBlock) return false;
    if (tiling.n >= roundUp(sizes_.n, 32) + 32) return false;
    // A tile that is half empty is only of use if there is none smaller.
    if (tiling.m > 16 && tiling.m >= 2 * sizes_.m) return false;
    // So many multiply-adds to a thread leave too few warps to hide a tile's start and end. They
    // lost on every layer of ResNet-50 and BERT, and gain 2% at 4096 cubed.
    if (!instruction_ && sumsOf(tiling) > 64 &&
        (!copied_ || sizes_.steps < 256 || tasksOf(sizes_, tiling) < 6 * target_.processors)) {
      return false;
    }
    if (tiling.splitK > 1) {
      const int64_t unit = instruction_ ? instruction_->lines : 16;
      const bool divides = sizes_.fixedSteps && sizes_.steps * sizes_.tileK >= shallowestSplit &&
                           sizes_.steps % tiling.splitK == 0 &&
                           tiling.n % (unit * tiling.splitK) == 0 &&
                           (!instruction_ || tiling.m % (instruction_->rows * tiling.warps) == 0);
      // Blocks of a cluster exchange only Float32.
      if (!divides || (ranksInBlock(tiling) == 1 && computeType(type_) != ElementType::Float32) ||
          tasksOf(sizes_, tiling) > 3 * target_.processors) {
        return false;
      }
    }
    return registersOf(tiling) <= threadRegisters;
  }

  const Problem& problem_;
  bool isConv_;
  const Target& target_;
  ElementType type_;
  const MmaInstruction* instruction_;
  Sizes sizes_;
  Feed feed_;
  bool copied_;  ///< Whether the operands pass through no registers
  int sumBytes_;
};

}  // namespace

std::vector<Rated<Tiling>> warpTilingsOf(const Problem& problem, const Gemm& gemm) {
  const WarpGemm model(problem, gemm);
  const bool matrix = usesMma(problem.target, problem.stage.operandType);
  std::vector<Rated<Tiling>> found;
  for (const TileShape& shape : matrix ? std::span<const TileShape>(matrixShapes)
                                       : std::span<const TileShape>(multiplyAddShapes)) {
    for (const int splitK : {1, 2, 4, 8}) {
      if (const auto tiling = model.complete(shape, splitK))
        found.push_back({*tiling, model.workOf(*tiling)});
    }
  }
  constexpr Tiling smallest{.m = 16, .n = 16, .warps = 1};
  if (found.empty()) found.push_back({smallest, model.workOf(smallest)});
  return found;
}

}  // namespace smalti::internal::codegen
