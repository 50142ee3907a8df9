#include "ops/expr/float8.h"

#include <bit>
#include <limits>

#include "ops/expr/expr_walk.h"
#include "ops/expr/small_formats.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

constexpr SmallFormat format{"float8e4m3fn", SmallFormat::Kind::Finite, 8, 3, 7};
constexpr int droppedBits = 23 - format.mantissaBits;
/// From a Float32's exponent and leading mantissa bits to a code.
constexpr int rebias = (127 - format.bias) << format.mantissaBits;
constexpr int codeOfNan = 0x7f;
/// The last place of this number is the step between subnormal codes.
constexpr float anchor = 0x1p14F;

/// Both encodings begin by taking the magnitude of what they are given.
Expr sourceOf(const Expr& result, const std::function<Expr(const Expr&)>& convert) {
  for (const Expr& size : collect(result, Op::Abs)) {
    if (size.type() == Float32 && convert(size.operand(0)) == result) return size.operand(0);
  }
  return {};
}

}  // namespace

Expr encodeFloat8(const Expr& real) {
  const Expr size = minimum(apply(Op::Abs, {real}), format.highest());
  const auto leading = [](const Expr& bits) { return apply(Op::ShiftRight, {bits, droppedBits}); };
  const Expr bits = bitcast(size, Int32);
  const Expr normal = leading(bits + ((1 << (droppedBits - 1)) - 1) + (leading(bits) & 1)) - rebias;
  const Expr subnormal = bitcast(size + anchor, Int32) - std::bit_cast<int32_t>(anchor);
  const Expr magnitude =
      where(size < 0x1p-6, subnormal, where(equal(size, size), normal, codeOfNan));
  return cast(magnitude | (apply(Op::ShiftRight, {bitcast(real, Int32), 24}) & 0x80), UInt8);
}

Expr decodeFloat8(const Expr& code) {
  const Expr magnitude = cast(code, Int32) & 0x7f;
  const Expr normal = bitcast(apply(Op::ShiftLeft, {magnitude + rebias, droppedBits}), Float32);
  // With no product, which a pass might fence and so hide from codeOfReal.
  const Expr subnormal = bitcast(magnitude | std::bit_cast<int32_t>(anchor), Float32) - anchor;
  const Expr size =
      where(magnitude < 8, subnormal,
            where(magnitude < codeOfNan, normal, std::numeric_limits<double>::quiet_NaN()));
  return where(code < 0x80, size, -size);
}

Expr realOfCode(const Expr& code) {
  const bool plausible =
      code.op() == Op::Cast && code.type() == UInt8 && code.operand(0).op() == Op::Or;
  return plausible ? sourceOf(code, encodeFloat8) : Expr();
}

Expr codeOfReal(const Expr& real) {
  if (real.op() != Op::Select || real.type() != Float32 || real.operand(0).op() != Op::Less)
    return {};
  const Expr& code = real.operand(0).operand(0);
  return code.type() == UInt8 && decodeFloat8(code) == real ? code : Expr();
}

Expr realOfRounded(const Expr& rounded) {
  return sourceOf(rounded,
                  [](const Expr& real) { return roundTo(format, real, {.saturate = true}); });
}

Expr widenedOperand(const Expr& operand, ElementType type) {
  return operand.type() == UInt8 && isFloat(type) ? decodeFloat8(operand) : cast(operand, type);
}

}  // namespace smalti::internal::inline ops
