#pragma once

// What the templates share that offer split products beside multiply-adds.

#include "codegen/templates/common/templates.h"
#include "codegen/templates/gpu/common/operand.h"
#include "codegen/tile/split_products.h"

namespace smalti::internal::codegen {

/// The problem with tf32 allowed, if its stage may run as split products.
std::optional<Problem> forSplitProducts(const Problem& problem);

/// The end of a program's name.
std::string suffixOf(Split split);

/// The tiles of an operand that is not constant, as pieces in shared memory. The consumer makes
/// them, best while the MMA unit is busy with other tiles.
class PieceTiles {
 public:
  /// As pipelineTiles(). Where it can, TMA fetches the whole tiles into `depth` stages, unless that
  /// is zero. The pieces have `stages`, which is one or two.
  PieceTiles(Builder& b, const Stage& stage, Split split, const Operand& operand,
             const Placement& place, const Expr& rows, const Expr& columns, const Expr& step,
             int depth, int stages);

  /// Makes the next, once every warpgroup has come here.
  void advance(Builder& b) const;
  const Exprs& pieces() const { return pieces_; }

 private:
  Expr whole_;
  Exprs pieces_;
};

/// The pieces of a tile, in registers.
Exprs keepPieces(Builder& b, Split split, const Expr& value);

/// Starts the Dots that give `sums` the scaled sum over `k` of left * right.
void dotPieces(Builder& b, Split split, const Expr& sums, const Exprs& left, const Exprs& right,
               const Expr& k);

}  // namespace smalti::internal::codegen
