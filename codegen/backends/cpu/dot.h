#pragma once

// A Dot on a CPU. Both operands are loads of elements narrower than the sums, and neighbours along
// K share a 32-bit word. For bfloat16s, with k < 2:
//
//   sums(i, j) += left[i * pitch + k] * right[j * 2 + k]
//
// That is one instruction for each register of sums. A Dot with a longer K finds each further pair
// a whole row of the right operand on. One whose left rows are 64 bytes goes to AMX, where there is
// that: its 32x32 sums then stay in the unit, so they can only be set to zero and stored whole.
//
// Beside Int8s on the left, the right operand may instead be unsigned codes that are unpacked in
// registers. Each four along K must lie a byte apart in one word:
//
//   sums(i, j) += left[i * pitch + k] * (words[k / 8 * width + j] >> (k % 4 * 8 + k / 4 % 2 * 4) &
//   15)

#include "codegen/target/target.h"
#include "ops/expr/expr.h"

namespace smalti::internal::codegen::cpu {

constexpr int wordBytes = 4;
constexpr int matrixRowBytes = 64;
/// The rows, and the columns, of the sums that AMX holds.
constexpr int matrixSide = 32;

/// The instructions that multiply a left operand of `type`.
DotUnit dotUnitOf(const Target& target, ElementType type);

/// The bytes that the target's instructions take on the left. On the right they take Int8.
ElementType leftByteOf(const Target& target);

/// Of an integer type of up to 32 bits.
Bounds rangeOf(ElementType type);
/// Of an Int32 expression: the range of a byte, of a difference of two or of a clamp, or else its
/// type's.
Bounds rangeOf(const Expr& value);

/// Without VNNI, x86 adds pairs of products of bytes in 16 bits, and saturates. Whether the target
/// has that instruction and these weights are too small to saturate it.
bool addsPairsOfBytes(const Target& target, const Expr& weights);

/// Whether the target has instructions that multiply Int8s by unsigned codes of `bits`.
bool multipliesCodes(const Target& target, int bits);

}  // namespace smalti::internal::codegen::cpu
