#pragma once

// The instructions with which one warp multiplies small matrices: mma.sync, MFMA and WMMA. Each is
// a row of one table, since they all share out their operands alike. A lane has a line and a part:
//
//   left   rows `line`, `line + lines`...    depths `part * depthRun` and the rest of that run,
//   right  column `line`                     and the same again every `parts * depthRun`
//   sums   the same rows as left             columns `part * columnRun()` and the rest of that run
//
// For mma.sync.m16n8k16, line = lane / 4 and part = lane % 4. AMD's instructions hold the transpose
// of these sums, so they are given the right operand first.

#include "codegen/target/target.h"
#include "ops/expr/expr.h"

namespace smalti::internal::codegen {

struct MmaInstruction {
  MmaUnit unit;
  ops::ElementType operand;  ///< Beside an Int8, the left operand may also be a UInt8
  const char* name;          ///< Without its vendor's prefix
  int rows;
  int lines;  ///< Also its columns
  int parts;
  int depth;
  int depthRun;
  /// Whether the parts of a line are neighbouring lanes, rather than the lines of a part.
  bool partsAdjacent = false;
  /// Whether it rounds its operands to tf32.
  bool rounds = false;
  /// Whether a lane's sums are `parts` columns apart. Exchanging columns of `right` hides that.
  bool stridesSums = false;
  /// Whether every part of a line holds all of its depth.
  bool repeatsOperands = false;
  /// Whether it takes no UInt8, for which the lowering then makes up.
  bool signedOnly = false;
  /// If only one of the unit's processors has it. The first row that fits is taken.
  const char* processor = nullptr;

  int columnRun() const { return lines / parts; }
  int depthParts() const { return repeatsOperands ? 1 : parts; }
  ops::Expr lineOf(const ops::Expr& thread) const {
    return (partsAdjacent ? thread / parts : thread) % lines;
  }
  ops::Expr partOf(const ops::Expr& thread) const {
    return (partsAdjacent ? thread : thread / lines) % parts;
  }
};

/// Whether products of `type` run on Hopper's asynchronous instruction, which is not in the table.
bool usesWarpgroups(const Target& target, ops::ElementType type);

/// Whether that instruction can also take Float32s: see BlockConfig::tensorFloatGroups.
bool hasTensorFloatGroups(const Target& target);

/// The instruction for products of `type`, if they run on one of the table's.
const MmaInstruction* mmaInstructionOf(const Target& target, ops::ElementType type);

/// Whether they run on either.
bool usesMma(const Target& target, ops::ElementType type);

}  // namespace smalti::internal::codegen
