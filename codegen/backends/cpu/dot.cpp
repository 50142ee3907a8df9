#include "codegen/backends/cpu/dot.h"

#include <algorithm>

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

bool isWidenedByte(const Expr& value) {
  return value.op() == Op::Cast &&
         (value.operand(0).type() == Int8 || value.operand(0).type() == UInt8);
}

}  // namespace

DotUnit dotUnitOf(const Target& target, ElementType type) {
  if (type != Int16) return type == BFloat16 ? target.bfloatDots : target.byteDots;
  const bool has = target.architecture == Architecture::X86 && target.byteDots != DotUnit::None;
  return has ? DotUnit::Vector : DotUnit::None;
}

ElementType leftByteOf(const Target& target) {
  return target.architecture == Architecture::Arm ? Int8 : UInt8;
}

Bounds rangeOf(ElementType type) {
  const int64_t count = int64_t{1} << (8 * bytesOf(type));
  return isSigned(type) ? Bounds{-count / 2, count / 2 - 1} : Bounds{0, count - 1};
}

Bounds rangeOf(const Expr& value) {
  if (const auto known = value.integer()) return {*known, *known};
  if (isWidenedByte(value)) return rangeOf(value.operand(0).type());
  const Op op = value.op();
  const Exprs& operands = value.operands();
  const bool subtractsBytes = op == Op::Subtract && isWidenedByte(operands[0]) &&
                              (operands[1].integer() || isWidenedByte(operands[1]));
  if (op != Op::Select && op != Op::Minimum && op != Op::Maximum && !subtractsBytes)
    return rangeOf(Int32);
  const Bounds a = rangeOf(operands[operands.size() - 2]), b = rangeOf(operands.back());
  if (subtractsBytes) return {a.low - b.high, a.high - b.low};
  return {op == Op::Maximum ? std::max(a.low, b.low) : std::min(a.low, b.low),
          op == Op::Minimum ? std::min(a.high, b.high) : std::max(a.high, b.high)};
}

bool addsPairsOfBytes(const Target& target, const Expr& weights) {
  // Twice 255 times 64 is 32640.
  return target.architecture == Architecture::X86 && target.vectorBytes >= 32 &&
         weights.type() == Int32 && rangeOf(weights).low >= -64 && rangeOf(weights).high <= 64;
}

bool multipliesCodes(const Target& target, int bits) {
  const bool isX86 = target.architecture == Architecture::X86;
  if (target.byteDots != DotUnit::None) return isX86 || bits < 8;  // Arm's take them as signed
  return isX86 && target.vectorBytes >= 32 && bits < 8;
}

}  // namespace smalti::internal::codegen::cpu
