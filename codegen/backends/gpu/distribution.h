#pragma once

// Which thread holds which element of a tile.
//
// Each tile axis is spread on its own: a thread holds the positions `first + offset`, where
// `first` is made of some bits of its index. A tile's layout is the product of its axes' spreads,
// and is replicated over the bits that none of them uses. A 64x16 warpgroup accumulator is
//
//   rows     first = thread / 32 * 16 + thread / 4 % 8    offsets 0, 8
//   columns  first = thread % 4 * 2                       offsets 0, 1, 8, 9
//
// So a row's maximum is held by the four threads that hold the row, and broadcasting it back moves
// no data. These are linear layouts in product form, which also allows extents like 192.

#include <unordered_map>

#include "codegen/target/mma_instruction.h"
#include "codegen/tile/analysis.h"
#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

enum class MmaKind : uint8_t { MultiplyAdds, Warp, Warpgroup };

/// What a program's Dots of `type` run on.
MmaKind mmaKindOf(const Program& program, const Target& target, ElementType type);

/// Whether its Dots take tf32 on warpgroups, whose operands must be rounded beforehand.
inline bool roundsToTensorFloats(const Program& program) {
  return program.config.tensorFloatGroups && program.config.split == Split::None;
}

struct Spread {
  Expr first = 0;
  std::vector<int64_t> offsets;
  unsigned threadBits = 0;
};

/// Four runs of sixteen bytes of a 16-bit type fill whole sectors of memory.
struct Runs {
  int64_t longest = 8;
  int64_t sideBySide = 4;
};

/// The most successive elements along `position` that one instruction can move, up to a whole run.
int64_t widestVectorOf(const Expr& offset, const Expr& mask, const Expr& position);

struct Distribution {
  /// An Axis: a thread's index in its consumer.
  Expr thread;
  std::unordered_map<Expr, Spread> spreads;

  /// The positions along `axes` of each element that a thread holds, in row-major order.
  std::vector<Exprs> elements(const Exprs& axes) const;
  int64_t countOf(const Exprs& axes) const;
  /// Where in that order the element at `positions` is. The thread must hold it.
  int64_t registerOf(const Exprs& axes, std::span<const Expr> positions) const;
  unsigned threadBitsOf(const Exprs& axes) const;
  /// True in one of each set of threads that hold the same elements.
  Expr ownerOf(const Exprs& axes) const;

  /// Spreads a tile so that each thread holds runs along the last axis, and a few threads hold
  /// neighbouring runs.
  void spreadInRuns(const Exprs& axes, Runs runs = {});
  /// The same, but neighbouring threads hold neighbouring rows.
  void spreadByRows(const Expr& rows, const Expr& columns);
};

/// Whether a Dot of multiply-adds has so many sums in each thread that its left operand is worth
/// staging transposed, although that takes it through registers. Both operands then arrive as
/// vectors at one k, which the assembler spreads over the register banks with few conflicts.
bool wantsLeftTransposed(const Dot& dot, const Program& program, const Target& target);

/// Whether a tf32 Dot on warpgroups sums over the columns of another. A thread holds columns 2t and
/// 2t + 1 of each eight, and passes them as t and t + 4, so the right operand is stored to match.
bool takesSumsAsTensorFloats(const Dot& dot, const Program& program);

Distribution distribute(const Program& program, const Target& target);

}  // namespace smalti::internal::codegen
