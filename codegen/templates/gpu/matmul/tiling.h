#pragma once

#include "codegen/templates/gpu/matmul/gemm.h"

namespace smalti::codegen {

struct Tiling {
  int64_t rows;
  int64_t columns;
  int warps = 4;
  int teams = 1;
  bool persistent = false;
  int split = 1;  ///< Blocks of a cluster that each take a part of the depth
  int stack = 1;  ///< Blocks of a cluster that take neighbouring rows and share the right operand
  int stages = 1;
  /// Whether the copy engine fetches the epilogue's largest load, into a stage for each team.
  bool streamsEpilogue = false;
  bool tensorFloatGroups = false;  ///< As in Crew
};

/// Best first, by a model of the time that each takes.
std::vector<Tiling> tilingsOf(const Problem& problem, const Product& product);
/// The same, where products do not run on warpgroups.
std::vector<Tiling> warpTilingsOf(const Problem& problem, const Product& product);

/// A product at the sizes that it is tuned for.
struct Sizes {
  int64_t batch, rows, columns, steps, stepDepth;
  bool fixedSteps;
  int64_t rowSums;
  bool streamable;            ///< Whether the epilogue has a load that could be streamed
  double epilogueBytes;       ///< Read and written for each result
  double epilogueOperations;  ///< For each result
};

Sizes sizesOf(const Problem& problem, const Product& product);
int64_t tasksOf(const Sizes& sizes, const Tiling& tiling);

/// The time of things that overlap imperfectly: a little more than the longest.
double overlapped(std::initializer_list<double> times);

}  // namespace smalti::codegen
