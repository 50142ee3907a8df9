#pragma once

// What a block is made of: its warps and their roles, and the use of its shared memory.

#include "codegen/backends/gpu/distribution.h"

namespace smalti::internal::codegen {

/// A two-dimensional tile in shared memory, in one or more stages. With a swizzle it is stored as
/// panels, each all the rows by `swizzleBytes`, as TMA and the MMA unit expect.
/// Without, it is one panel whose rows are padded to fall in different banks.
struct Staging {
  ElementType type;
  int64_t rows;
  int64_t columns;
  int swizzleBytes = 0;
  int stages = 1;
  int64_t start = 0;
  /// Whether it is the tile's transpose that is stored so.
  bool transposed = false;
  /// Whether each eight columns lie in the order 0 2 4 6 1 3 5 7: see takesSumsAsTensorFloats().
  bool evensFirst = false;

  int64_t panelColumns() const { return swizzleBytes / bytesOf(type); }
  int64_t panelBytes() const { return rows * swizzleBytes; }
  int64_t stageBytes() const;
  /// In elements from the start of a stage, before the swizzle.
  Expr offsetOf(const Expr& row, const Expr& column) const;
};

constexpr int barrierBytes = 8;

/// How a pipeline's tiles reach their stages.
enum class Fetch : uint8_t {
  Tma,       ///< A producer warp of its own drives TMA
  OnDemand,  ///< The consumer computes each when it advances; a warpgroup MMA may read the last
  Prefetch,  ///< The consumer fetches ahead
};

struct PipelinePlan : Staging {
  Fetch fetch = Fetch::OnDemand;
  /// Whether it is prefetched by asynchronous copies, several tiles ahead, rather than loaded or
  /// computed in registers, one tile ahead.
  bool asynchronous = false;
  /// For TMA, which producer warp and tensor map copy it.
  int producer = -1;
  /// The blocks of a cluster that each copy a share of the rows into all of their memories.
  int multicast = 1;
  /// Its barriers: one that says "full" for each stage, then one that says "empty".
  int64_t barriers = 0;
};

struct BlockPlan {
  Distribution distribution;
  std::vector<PipelinePlan> pipelines;
  std::vector<int64_t> scratch;  ///< By buffer: where a Scratch starts
  int producers = 0;
  /// Where the target has no such clusters, one block holds all of a cluster's consumers: this
  /// many, each with `rankBytes` of shared memory. All must then take the same branches and loops.
  int ranks = 1;
  int64_t rankBytes = 0;
  int cluster = 1;        ///< In blocks
  int consumerWarps = 0;  ///< Of all consumers and ranks; the producer warps follow them
  int warps = 0;
  /// Whether the producers hand their registers to the consumer, which needs a whole warpgroup of
  /// them.
  bool movesRegisters = false;
  bool fewBlocks = false;     ///< Hardly more than one for each SM
  int64_t accumulators = 0;   ///< Registers of each thread that Dots write
  int64_t exchange = 0;       ///< Where threads pass values: reductions, and a Dot's left operand
  int64_t exchangeBytes = 0;  ///< Of each consumer
  int64_t clusterInbox = 0;
  int64_t clusterBarrier = 0;
  /// Two, used in turn, since one block may send its next share while another waits for the last.
  int64_t gatherBarriers = -1;
  int64_t sharedBytes = 0;
  /// What the block needs more of than the target has; empty if it fits.
  std::string shortfall;

  std::vector<int> pipelinesWith(Fetch fetch) const;
  bool uses(Fetch fetch) const { return !pipelinesWith(fetch).empty(); }
};

/// Whether a pipeline's tiles are parts of a row-major matrix, aligned or not. A thread can then
/// take a little of many rows, which it cannot afford if it must divide to find each.
bool copiesRows(const Pipeline& pipeline);

BlockPlan planBlock(const Program& program, const Target& target);

/// A SumAcrossCluster sends whole packets of 32-bit words: this many from each thread to each
/// block.
constexpr int packetWords = 4;
int64_t wordsSentBy(const SumAcrossCluster& sum, const Distribution& distribution);

/// Where warps must meet in a reduction, the lanes of each first divide its totals between them.
/// This is how many a thread is then left with.
int64_t totalsExchangedBy(const ReduceTile& reduce, const Distribution& distribution,
                          const Target& target);

/// How a Dot without an MMA unit lays out a left operand that is not a pipeline.
Staging stagingOfLeft(const Dot& dot, const BlockPlan& plan);

}  // namespace smalti::internal::codegen
