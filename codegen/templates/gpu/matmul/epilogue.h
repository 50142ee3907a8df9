#pragma once

#include "codegen/templates/gpu/matmul/band.h"
#include "codegen/templates/gpu/matmul/tiling.h"

namespace smalti::internal::codegen {

/// A load of the outputs' values, such as a residual, that TMA could fetch by tiles.
Expr pipelinableEpilogueLoad(const Stage& stage, const Gemm& gemm, const Exprs& values);

/// `value` at `point`. A load that is the same down a `column` is not masked row by row, so that
/// one serves all the rows.
Expr sharingColumnLoads(const Gemm& gemm, const Expr& value, const Point& point,
                        const Point& column);

/// `value`, with those loads made now, into registers.
Expr keepingColumnLoads(Builder& b, const Gemm& gemm, const Expr& value, const Point& column);

/// Computes and stores a GEMM's outputs, straight from its accumulators.
class Epilogue {
 public:
  /// Starts to fetch what the outputs read, so make it before the main loop. The task has the
  /// columns at `place`, which is `firstPlace` plus a tile axis.
  Epilogue(Builder& b, const Problem& problem, const Gemm& gemm, const Tiling& tiling,
           GemmBand& band, const Expr& firstPlace, const Expr& j);

  /// Gives the tile that one of the outputs' Variables stands for.
  void define(const Expr& variable, const Expr& tile) { point_ = point_.with(variable, tile); }
  /// Of the tile of rows from `firstRow`, along the tile axis `i`.
  void store(const Expr& firstRow, const Expr& i);

 private:
  Builder& b_;
  const Stage& stage_;
  const Gemm& gemm_;
  Expr j_;
  Point column_, point_;
  Expr pipelined_;  ///< The tile of a load that TMA fetches, if any
};

}  // namespace smalti::internal::codegen
