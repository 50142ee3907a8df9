#pragma once

// How tiles map to vector registers. With eight lanes and (i, j) = arange(2, 20), a statement over
// both axes has six pieces: i is 0 or 1, and j is 0 + lane, 8 + lane or, with a lane axis of four,
// 16 + lane. Substituting those into an expression leaves the lane as its only tile axis.

#include <map>

#include "codegen/llvm/function.h"
#include "codegen/tile/program.h"

namespace smalti::internal::codegen::cpu {

/// The part of a statement that one vector instruction does.
struct Piece {
  Exprs axes;
  Exprs positions;  ///< For each axis: a constant, or a constant plus `lane`
  Expr lane;        ///< An Axis, if there are several lanes
  int lanes = 1;

  Expr of(const Expr& expr) const;
};

class Registers {
 public:
  Registers(ir::Function& f, const Program& program);

  /// Every piece of the tile axes that occur in `roots`, the last axis varying fastest.
  std::vector<Piece> piecesOf(const Exprs& roots) const;

  /// `variable` has had `piece` substituted. It may be read anywhere, and written only in whole
  /// registers.
  ir::Value read(const Expr& variable, const Piece& piece);
  void write(const Expr& variable, ir::Value value);

 private:
  /// The dimension of a tile that runs along registers.
  struct Along {
    int dimension;
    int64_t extent;
  };
  struct Place {
    ir::Value slot;
    int lane;
    int lanes;
  };

  bool runsAlongRegisters(const Expr& axis) const;
  Place placeOf(const Expr& variable, const Exprs& indices);

  ir::Function& f_;
  const Program& program_;
  int width_;
  std::map<int, Along> along_;
  /// By a variable's id followed by the indices of the register's first element.
  std::map<std::vector<int64_t>, ir::Value> slots_;
};

}  // namespace smalti::internal::codegen::cpu
