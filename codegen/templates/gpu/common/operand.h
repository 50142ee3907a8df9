#pragma once

#include "codegen/templates/common/access.h"

namespace smalti::internal::codegen {

/// A batch of matrices that a GPU template pipelines through shared memory, tile by tile.
struct Operand {
  Expr element;
  Exprs batch;
  Exprs rows;
  Exprs columns;

  Operand transposed() const { return {element, batch, columns, rows}; }
};

/// Whether TMA can fetch its tiles.
bool isCopyable(const Stage& stage, const Operand& operand);

/// Where a pipeline's tile lies, at one step, in the matrix that `batch` picks.
struct Placement {
  Point batch;
  Expr firstRow;
  Expr firstColumn;
};

/// At the tile axes `rows` and `columns` of such a tile, and zero outside the matrix.
Expr elementOfTile(const Operand& operand, const Placement& place, const Expr& rows,
                   const Expr& columns);

/// A pipeline of tiles over (rows, columns), zero outside the matrix: copied if it can be, else
/// computed.
Expr pipelineTiles(Builder& b, const Stage& stage, const Operand& operand, const Placement& place,
                   const Expr& rows, const Expr& columns, const Expr& step, int depth);

}  // namespace smalti::internal::codegen
