#pragma once

#include "codegen/templates/gpu/matmul/gemm.h"

namespace smalti::internal::codegen {

struct Tiling {
  int64_t rows;
  int64_t columns;  ///< Of all the twins together
  int warps = 4;
  int consumers = 1;
  bool persistent = false;
  int splitK = 1;  ///< Blocks of a cluster that each take a part of the depth
  int stack = 1;   ///< Blocks of a cluster that take neighbouring rows and share the right operand
  int stages = 1;
  /// Whether TMA fetches the epilogue's largest load, into a stage for each consumer.
  bool pipelinesEpilogue = false;
  bool tensorFloatGroups = false;  ///< As in BlockConfig
};

/// Best first, by a model of the time that each takes.
std::vector<Tiling> tilingsOf(const Problem& problem, const Gemm& gemm);
/// The same, where matmuls do not run on warpgroups.
std::vector<Tiling> warpTilingsOf(const Problem& problem, const Gemm& gemm);

/// A matmul at the sizes that it is tuned for.
struct Sizes {
  int64_t batch, rows, columns, steps, tileK;
  bool fixedSteps;
  int64_t rowSums;
  bool pipelinable;           ///< Whether the epilogue has a load that could be pipelined
  double epilogueBytes;       ///< Read and written for each result
  double epilogueOperations;  ///< For each result
  int64_t matmuls;            ///< One, and its twins, which share the columns
};

Sizes sizesOf(const Problem& problem, const Gemm& gemm);
int64_t tasksOf(const Sizes& sizes, const Tiling& tiling);
/// Whether each of the matmuls gets a useful share of the tile's columns, and all of K.
bool suitsTwins(const Sizes& sizes, const Tiling& tiling);

/// The time of things that overlap imperfectly: a little more than the longest.
double overlapped(std::initializer_list<double> times);

}  // namespace smalti::internal::codegen
