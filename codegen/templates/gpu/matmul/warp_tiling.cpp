// The tilings of a matmul whose consumer fetches its own operands, and the model that ranks them.
// Its warps multiply with a MmaInstruction or with multiply-adds. Several blocks on a processor
// hide each other's waits and epilogues; a small matmul gets more warps by splitting its depth.

#include <algorithm>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/matmul/tiling.h"

namespace smalti::internal::codegen {
namespace {

constexpr int mostStages = 8;
constexpr int64_t shallowestSplit = 128;
constexpr int64_t threadRegisters = 255;
constexpr int64_t processorRegisters = 65536;

struct TileShape {
  int64_t rows, columns;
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

class Model {
 public:
  Model(const Problem& problem, const Gemm& gemm)
      : target_(problem.target),
        type_(problem.stage.operandType),
        instruction_(mmaInstructionOf(target_, type_)),
        sizes_(sizesOf(problem, gemm)),
        feed_(feedOf(problem.stage, gemm)),
        copied_(target_.asynchronousCopies && feed_ != Feed::Computed),
        sumBytes_(bytesOf(problem.stage.result.type())) {}

  /// With the number of stages that suits it best, if the target can run it at all.
  std::optional<Tiling> complete(const TileShape& shape, int splitK) const {
    Tiling tiling{shape.rows, shape.columns, shape.warps, 1, false, splitK};
    if (!instruction_) tiling.warps = shape.warps * 32 / target_.warpThreads;
    if (!isLegal(tiling)) return std::nullopt;
    const int64_t steps = sizes_.fixedSteps ? sizes_.steps / splitK : mostStages;
    std::optional<Tiling> best;
    // Asynchronous copies need a stage to land in while another is read.
    for (tiling.stages = copied_ && steps > 1 ? 2 : 1;
         tiling.stages <= std::min<int64_t>(steps, copied_ ? mostStages : 2); ++tiling.stages) {
      if (residentBlocks(tiling) > 0 && (!best || estimate(tiling) <= estimate(*best)))
        best = tiling;
    }
    return best;
  }

  /// In clock cycles, for the busiest processor. The constants are fitted to timings on an H100.
  double estimate(const Tiling& tiling) const {
    const double rows = tiling.rows, columns = tiling.columns, depth = sizes_.tileK;
    const double stepBytes = (rows + columns) * depth * bytesOf(type_);
    const int64_t count = sizes_.steps / tiling.splitK;
    const double steps = count;
    // Large clusters leave some processors of each group unused.
    const bool clustered = tiling.splitK > ranksInBlock(tiling);
    const int64_t processors =
        clustered && tiling.splitK > 2 ? divideUp(target_.processors * 10, 11) : target_.processors;
    const int64_t blocks =
        divideUp(tasksOf(sizes_, tiling) * tiling.splitK / ranksInBlock(tiling), processors);
    const double consumers = blocks * ranksInBlock(tiling);

    // What one step of one consumer takes of each of the processor's units.
    const auto [high, wide] = warpTileOf(tiling);
    const double multiply = rows * columns * depth / multipliesPerCycle();
    const double reads = instruction_ ? tiling.warps * (high + wide) * depth * bytesOf(type_) / 128
                                      : tiling.warps * (high + wide) * depth * sumBytes_ / 4.8;
    const double shared = reads + stepBytes / 128;
    const double fetch = stepBytes / 55;
    const double exposure = !instruction_ && sumsOf(tiling) >= 64 ? 1.25 : 1;
    const double epilogue = exposure * rows * columns / tiling.splitK *
                            (sizes_.epilogueBytes / 21 + (2 + sizes_.epilogueOperations) / 128);
    const double exchange = tiling.splitK > 1 ? rows * columns / 8.5 + (clustered ? 520 : 0) : 0;
    const double busy =
        consumers *
        (48 * tiling.warps + steps * overlapped({multiply, shared, fetch}) + epilogue + exchange);

    // A consumer alone has at most a quarter of a processor for each warp, and waits for memory.
    const double share = 4.0 / std::min(tiling.warps, 4);
    const double issue = stepBytes / 217 * share;
    const int ahead = copied_ ? std::max(tiling.stages - 1, 1) : 1;
    const double step = overlapped({132 + multiply * share + issue + reads / 8,
                                    tiling.stages < steps ? 565.0 / ahead : 0}) +
                        (tiling.stages == 1 && steps > 1 ? 60 : 0);
    const double start = 1190 + 0.3 * tiling.stages * issue + (tiling.splitK > 1 ? 170 : 0);
    const double alone = start + steps * step + (epilogue + exchange) * share;
    return overlapped({busy, divideUp(blocks, residentBlocks(tiling)) * alone});
  }

 private:
  int64_t threadsOf(const Tiling& tiling) const { return tiling.warps * target_.warpThreads; }
  int64_t sumsOf(const Tiling& tiling) const {
    return tiling.rows * tiling.columns / threadsOf(tiling);
  }
  int ranksInBlock(const Tiling& tiling) const {
    return tiling.splitK > target_.largestCluster ? tiling.splitK : 1;
  }

  double multipliesPerCycle() const {
    return instruction_ ? (sumBytes_ == 8 ? 100 : 2600.0 / bytesOf(type_)) : 464.0 / sumBytes_;
  }

  /// The rows and columns that a warp loads at each depth; for multiply-adds, that a thread does.
  std::pair<int64_t, int64_t> warpTileOf(const Tiling& tiling) const {
    if (!instruction_) return {tiling.rows * 16 / threadsOf(tiling), tiling.columns / 16};
    const int across =
        tiling.splitK > 1 ? 1
                          : columnWarpsOf(*instruction_, tiling.rows, tiling.columns, tiling.warps);
    return {tiling.rows * across / tiling.warps, tiling.columns / across};
  }

  /// For each thread, roughly.
  int64_t registersOf(const Tiling& tiling) const {
    const auto [high, wide] = warpTileOf(tiling);
    const int64_t sums =
        tiling.rows * tiling.columns * std::max(sumBytes_, 4) / 4 / threadsOf(tiling);
    const int64_t staged =
        (tiling.rows + tiling.columns) * sizes_.tileK * bytesOf(type_) / 4 / threadsOf(tiling);
    int64_t operands = (high + wide / 4) * sumBytes_;
    if (instruction_) {
      operands = (high + wide) * (instruction_->repeatsOperands ? 32 : 16) / target_.warpThreads;
      if (feed_ == Feed::Scaled) operands += high * sizes_.tileK / target_.warpThreads;
    }
    return 24 + sums + operands +
           (copied_ ? staged / 3 : staged * (feed_ == Feed::Computed ? 4 : 2));
  }

  int64_t residentBlocks(const Tiling& tiling) const {
    const auto stageBytes = [&](int64_t lines) {
      const int64_t bytes = lines * sizes_.tileK * bytesOf(type_);
      // Without an MMA unit, the rows are padded, whichever way they run.
      return instruction_ ? bytes : bytes + std::max(lines, sizes_.tileK) * bufferAlignment;
    };
    int64_t bytes = tiling.stages * (stageBytes(tiling.rows) + stageBytes(tiling.columns));
    if (!instruction_) bytes += 256;
    if (tiling.splitK > 1) bytes += tiling.rows * tiling.columns * sumBytes_ + 128;
    if (!instruction_ && feed_ == Feed::Scaled)
      bytes += tiling.rows * (sizes_.tileK + 4) * sumBytes_;
    const int64_t threads = threadsOf(tiling) * ranksInBlock(tiling);
    return std::min(
        target_.sharedBytes / (bytes * ranksInBlock(tiling)),
        processorRegisters * (target_.warpThreads / 32) / (threads * registersOf(tiling)));
  }

  bool isLegal(const Tiling& tiling) const {
    if (!suitsTwins(sizes_, tiling)) return false;
    if (threadsOf(tiling) * ranksInBlock(tiling) > target_.largestBlock) return false;
    if (tiling.columns >= roundUp(sizes_.columns, 32) + 32) return false;
    // A tile that is half empty is only of use if there is none smaller.
    if (tiling.rows > 16 && tiling.rows >= 2 * sizes_.rows) return false;
    // So many multiply-adds to a thread leave too few warps to hide a tile's start and end. They
    // lost on every layer of ResNet-50 and BERT, and gain 2% at 4096 cubed.
    if (!instruction_ && sumsOf(tiling) > 64 &&
        (!copied_ || sizes_.steps < 256 || tasksOf(sizes_, tiling) < 6 * target_.processors)) {
      return false;
    }
    if (tiling.splitK > 1) {
      const int64_t unit = instruction_ ? instruction_->lines : 16;
      const bool divides =
          sizes_.fixedSteps && sizes_.steps * sizes_.tileK >= shallowestSplit &&
          sizes_.steps % tiling.splitK == 0 && tiling.columns % (unit * tiling.splitK) == 0 &&
          (!instruction_ || tiling.rows % (instruction_->rows * tiling.warps) == 0);
      // Blocks of a cluster exchange only Float32.
      if (!divides || (ranksInBlock(tiling) == 1 && computeType(type_) != ElementType::Float32) ||
          tasksOf(sizes_, tiling) > 3 * target_.processors) {
        return false;
      }
    }
    return registersOf(tiling) <= threadRegisters;
  }

  const Target& target_;
  ElementType type_;
  const MmaInstruction* instruction_;
  Sizes sizes_;
  Feed feed_;
  bool copied_;  ///< Whether the operands pass through no registers
  int sumBytes_;
};

}  // namespace

std::vector<Tiling> warpTilingsOf(const Problem& problem, const Gemm& gemm) {
  const Model model(problem, gemm);
  const bool matrix = usesMma(problem.target, problem.stage.operandType);
  std::vector<Tiling> found;
  for (const TileShape& shape : matrix ? std::span<const TileShape>(matrixShapes)
                                       : std::span<const TileShape>(multiplyAddShapes)) {
    for (const int splitK : {1, 2, 4, 8}) {
      if (const auto tiling = model.complete(shape, splitK)) found.push_back(*tiling);
    }
  }
  if (found.empty()) return {{.rows = 16, .columns = 16, .warps = 1}};
  std::stable_sort(found.begin(), found.end(), [&](const Tiling& left, const Tiling& right) {
    return model.estimate(left) < model.estimate(right);
  });
  found.resize(std::min(found.size(), shortList));
  return found;
}

}  // namespace smalti::internal::codegen
