#pragma once

// The instructions with which one warp multiplies small matrices: mma.sync, MFMA and WMMA. Each is
// a row of one table, since they all share out their operands alike. A lane has a line and a part:
//
//   left   rows `line`, `line + lines`...    along K, `part * kRun` and the rest of that run,
//   right  column `line`                     and the same again every `parts * kRun`
//   sums   the same rows as left             columns `part * columnRun()` and the rest of that run
//
// For mma.sync.m16n8k16, line = lane / 4 and part = lane % 4. AMD's instructions hold the transpose
// of these sums, so they are given the right operand first.

#include <optional>

#include "codegen/target/target.h"
#include "ops/expr/expr.h"

namespace smalti::internal::codegen {

struct MmaInstruction {
  MmaUnit unit;
  ops::ElementType operand;  ///< Beside an Int8, the left operand may also be a UInt8
  const char* name;          ///< Without its vendor's prefix
  int rows;                  ///< M
  int lines;                 ///< Also N
  int parts;
  int k;
  int kRun;
  /// Whether the parts of a line are neighbouring lanes, rather than the lines of a part.
  bool partsAdjacent = false;
  /// Whether it rounds its operands to tf32.
  bool rounds = false;
  /// Whether a lane's sums are `parts` columns apart. Exchanging columns of `right` hides that.
  bool stridesSums = false;
  /// Whether every part of a line holds all of its K.
  bool repeatsOperands = false;
  /// Whether it takes no UInt8, for which the lowering then makes up.
  bool signedOnly = false;
  /// If only one of the unit's processors has it. The first row that fits is taken.
  const char* processor = nullptr;

  int columnRun() const { return lines / parts; }
  int kParts() const { return repeatsOperands ? 1 : parts; }
  ops::Expr lineOf(const ops::Expr& thread) const {
    return (partsAdjacent ? thread / parts : thread) % lines;
  }
  ops::Expr partOf(const ops::Expr& thread) const {
    return (partsAdjacent ? thread : thread / lines) % parts;
  }
};

/// The shape of a warpgroup MMA, which is not in the table. Its N is any multiple of 8 up to 256.
constexpr int warpgroupThreads = 128;
constexpr int warpgroupM = 64;
constexpr int warpgroupKBytes = 32;

/// Whether Dots of `type` run on warpgroups, and so asynchronously.
bool usesWarpgroupMma(const Target& target, ops::ElementType type);

/// The instruction for Dots of `type`, if they run on one of the table's.
const MmaInstruction* mmaInstructionOf(const Target& target, ops::ElementType type);

/// Whether they run on either.
bool usesMma(const Target& target, ops::ElementType type);

/// Whether TMA, rather than the consumer, fetches their operands where those are views.
bool usesTma(const Target& target, ops::ElementType type);

/// How a row of an MMA's accumulator is dealt out: `threads` threads each take `run` neighbouring
/// columns, round and round.
struct AccumulatorLayout {
  int threads;
  int run;
};

/// Of Dots of `type`, unless they are multiply-adds.
std::optional<AccumulatorLayout> accumulatorLayoutOf(const Target& target, ops::ElementType type);

/// How many of a consumer's warps lie side by side in an `m` by `n` accumulator, so that each loads
/// least. A program with Dots of several shapes, or with a SumAcrossCluster, gives every warp whole
/// rows instead.
int columnWarpsOf(const MmaInstruction& instruction, int64_t m, int64_t n, int warps);

}  // namespace smalti::internal::codegen
