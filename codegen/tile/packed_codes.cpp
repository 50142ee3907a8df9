#include "codegen/tile/packed_codes.h"

#include "ops/expr/expr_walk.h"

namespace smalti::internal::codegen {
namespace {

using namespace ops;
using enum ElementType;

/// The Float32 whose last bit is worth one, and its bits.
constexpr double power = 0x1p23;
constexpr int64_t powerBits = 0x4B000000;

Expr shiftedRight(const Expr& word, const Expr& bits) {
  return bits.integer() == 0 ? word : apply(Op::ShiftRight, {word, cast(bits, UInt32)});
}

bool holds(ElementType type, const Expr& value) {
  if (type == Float16) return value.op() == Op::Bitcast && value.operand(0).type() == UInt16;
  return value.op() == Op::Narrow && value.narrowType() == type;
}

}  // namespace

Expr PackedWeight::value() const {
  const Expr raised = bitcast((shiftedRight(word, shift) & ((1 << bits) - 1)) | powerBits, Float32);
  return (wholeZero ? raised - (zero + power) : raised - power - zero) * scale;
}

std::optional<PackedWeight> asNarrowWeight(const Expr& value, ElementType type) {
  if (value.op() != Op::Multiply || !holds(type, value.operand(1))) return std::nullopt;
  const Expr& centred = value.operand(0);
  if (centred.op() != Op::Subtract) return std::nullopt;
  const Expr& offset = centred.operand(1);
  const Expr zero = offset.op() == Op::Add ? offset.operand(0) : offset - power;
  for (const Expr& field : collect(centred.operand(0), Op::ShiftRight)) {
    for (const int bits : {4, 8}) {
      PackedWeight it{field.operand(0), field.operand(1), bits, zero, value.operand(1), true};
      if (it.value() == value) return it;
    }
  }
  return std::nullopt;
}

Expr bitsOfFloat(const Expr& value, ElementType type) {
  if (type == Float16) return cast(bitcast(value, UInt16), UInt32);
  return shiftedRight(bitcast(cast(value, type), UInt32), 32 - 8 * bytesOf(type));
}

Expr floatIn(const Expr& word, const Expr& element, ElementType type) {
  if (type == Float32) return bitcast(word, Float32);
  if (type == Float16) return bitcast(cast(shiftedRight(word, element * 16), UInt16), Float16);
  const Expr high = where(equal(element, 0), apply(Op::ShiftLeft, {word, 16}), word & 0xffff0000);
  return bitcast(high, Float32);
}

}  // namespace smalti::internal::codegen
