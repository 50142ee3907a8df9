#include "codegen/templates/cpu/matmul/narrow_operands.h"

#include "codegen/backends/cpu/dot.h"
#include "ops/expr/expr_walk.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

bool fits(const Expr& value, ElementType type) {
  const Bounds range = rangeOf(value), room = rangeOf(type);
  return range.low >= room.low && range.high <= room.high;
}

std::optional<NarrowOperands> asBytes(const Target& target, const Expr& left, const Exprs& depth) {
  const bool centred = left.op() == Op::Subtract;
  const Expr byte = centred ? left.operand(0) : left;
  const Expr zero = centred ? left.operand(1) : integerConstant(Int32, 0);
  if (byte.op() != Op::Cast || bytesOf(byte.operand(0).type()) != 1 ||
      !isInteger(byte.operand(0).type()) || !fits(zero, byte.operand(0).type()) ||
      containsAny(zero, depth)) {
    return std::nullopt;
  }
  const ElementType type = leftByteOf(target);
  const int64_t flip = rangeOf(type).low - rangeOf(byte).low;
  return NarrowOperands{type, Int8, byte + flip, zero + flip};
}

}  // namespace

std::optional<NarrowOperands> narrowOperands(const Problem& problem, const Expr& left,
                                             const Expr& right, const Exprs& depth) {
  const auto& [stage, target, sizes] = problem;
  // These instructions take subnormals as zero, so a model's own bfloat16s are not enough: the user
  // must have asked for that precision.
  if (stage.operandType == BFloat16 && target.bfloatDots != DotUnit::None)
    return NarrowOperands{BFloat16, BFloat16, left, realConstant(Float32, 0)};
  if (stage.result.type() != Int32 || !fits(left, Int16) || !fits(right, Int16)) {
    return std::nullopt;
  }
  if (target.byteDots != DotUnit::None ? fits(right, Int8) : addsPairsOfBytes(target, right)) {
    if (auto bytes = asBytes(target, left, depth)) return bytes;
  }
  return NarrowOperands{Int16, fits(right, Int8) ? Int8 : Int16, left, integerConstant(Int32, 0)};
}

}  // namespace smalti::internal::codegen::cpu
