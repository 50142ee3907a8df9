#pragma once

#include "codegen/templates/gpu/common/ranking.h"
#include "codegen/templates/gpu/matmul/gemm.h"

namespace smalti::internal::codegen {

struct Tiling {
  int64_t m;
  int64_t n;  ///< Of all the twins together
  int warps = 4;
  int consumers = 1;
  bool persistent = false;
  int splitK = 1;     ///< Blocks of a cluster that each take a part of K
  int multicast = 1;  ///< Blocks of a cluster that take neighbouring rows and share the weights
  int stages = 1;
  /// Whether TMA fetches the epilogue's largest load, into a stage for each consumer.
  bool pipelinesEpilogue = false;
  bool tensorFloatGroups = false;  ///< As in BlockConfig
};

/// The tilings that the target can run, for a GEMM on warpgroups or, by the second, on warps.
std::vector<Rated<Tiling>> tilingsOf(const Problem& problem, const Gemm& gemm);
std::vector<Rated<Tiling>> warpTilingsOf(const Problem& problem, const Gemm& gemm);

/// A GEMM at the sizes that it is tuned for.
struct Sizes {
  int64_t batch, m, n, steps, tileK;
  int64_t stepBytes;  ///< Of one row of an operand's tile
  bool fixedSteps;
  int64_t matmuls;  ///< One, and its twins, which share N
  int64_t rowSums;
  bool pipelinable;           ///< Whether the epilogue has a load that could be pipelined
  double epilogueBytes;       ///< Read and written for each result
  double epilogueOperations;  ///< For each result
  /// The epilogue's loads that are the same down a column, along a row, and neither.
  int columnLoads, rowLoads, elementLoads;
  int64_t halo, slides;  ///< As in Gemm
  bool sumsColumns;
  bool promotes;  ///< As in promotesSums()
  Split split;
  /// Over the size of the right operand: that of what is fetched of it, and that of the pieces
  /// which the consumer makes of it.
  double rightSize = 1, madeSize = 0;
  bool gathersLeft, gathersRight;
  int lineCost = 1;  ///< How many lines of a matrix TMA could copy instead of a pixel of the image

  /// The rows of the left operand that each step fetches for a tile of `rows`.
  double fetchedRows(int64_t rows) const { return 1.0 * (rows + roundUp(halo, 8)) / slides; }
};

Sizes sizesOf(const Problem& problem, const Gemm& gemm);
int64_t tasksOf(const Sizes& sizes, const Tiling& tiling);
/// Whether each of the matmuls gets a useful share of the tile's columns, and all of K.
bool suitsTwins(const Sizes& sizes, const Tiling& tiling);
/// The part of a tiling's work that does not depend on how it copies and multiplies.
Work commonWorkOf(const Problem& problem, const Sizes& sizes, const Tiling& tiling);

/// How many panels of neighbouring columns the `tiles` tiles along N form. The tasks finish one
/// panel before they start the next, so that its weights stay in the L2 cache.
int64_t panelsOf(const Problem& problem, const Sizes& sizes, const Tiling& tiling, int64_t tiles);

}  // namespace smalti::internal::codegen
