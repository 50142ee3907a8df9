#include "ops/expr/small_formats.h"

#include <cmath>
#include <limits>

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;
using Kind = SmallFormat::Kind;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double notANumber = std::numeric_limits<double>::quiet_NaN();

Expr roundToInteger(const SmallFormat& format, const Expr& value, bool saturate) {
  const auto low = static_cast<int64_t>(format.lowest()),
             high = static_cast<int64_t>(format.highest());
  const Expr whole = cast(value, Int64);
  if (saturate) return minimum(maximum(whole, low), high);
  // ONNX leaves floats that are out of range undefined. Its reference gives zero.
  if (isFloat(value.type())) return where((whole >= low) & (whole <= high), whole, 0);
  return ((whole - low) & (high - low)) + low;
}

Expr roundToPowerOfTwo(const SmallFormat& format, const Expr& value, SmallRounding rounding) {
  constexpr int64_t one = int64_t{1} << 52;  // In the exponent field of a double
  constexpr int64_t raises[] = {one - 1, 0, one / 2};
  const Expr size = apply(Op::Abs, {cast(value, Float64)});
  const Expr held = minimum(maximum(size, format.lowest()), format.highest());
  const Expr power = bitcast(
      (bitcast(held, Int64) + raises[static_cast<int>(rounding.direction)]) & -one, Float64);
  return where(equal(held, rounding.saturate ? held : size), power, notANumber);
}

Expr roundToFloat(const SmallFormat& format, const Expr& value, bool saturate) {
  const Expr real = cast(value, Float32);
  const Expr size = minimum(apply(Op::Abs, {real}), format.highest() * 2);
  const Expr binade = maximum(bitcast(bitcast(size, Int32) & 0x7f800000, Float32),
                              std::ldexp(1.0, 1 - format.bias));
  const Expr step = binade * std::ldexp(1.0, -format.mantissaBits);
  const Expr rounded = apply(Op::RoundEven, {size / step}) * step;
  const double overflow = saturate || format.kind == Kind::Numeric ? format.highest()
                          : format.kind == Kind::Ieee              ? infinity
                                                                   : notANumber;
  const Expr magnitude = where(rounded > format.highest(), overflow, rounded);
  Expr result = bitcast(bitcast(magnitude, Int32) | (bitcast(real, Int32) & INT32_MIN), Float32);
  if (format.kind == Kind::UnsignedZero) return where(equal(magnitude, 0.0), 0.0, result);
  if (format.kind == Kind::Numeric) return where(equal(real, real), result, -0.0);
  return result;
}

}  // namespace

ElementType SmallFormat::carrier() const {
  switch (kind) {
    case Kind::Signed: return Int8;
    case Kind::Unsigned: return UInt8;
    case Kind::PowerOfTwo: return Float32;
    default: return Float16;
  }
}

double SmallFormat::decode(int code) const {
  const int signBit = 1 << (bits - 1), magnitude = code & (signBit - 1);
  if (kind == Kind::Unsigned) return code;
  if (kind == Kind::Signed) return magnitude - (code & signBit);
  if (kind == Kind::PowerOfTwo)
    return code == 2 * signBit - 1 ? notANumber : std::ldexp(1.0, code - bias);
  const int exponent = magnitude >> mantissaBits, mantissa = magnitude - (exponent << mantissaBits);
  const double sign = code & signBit ? -1 : 1;
  if (kind == Kind::Ieee && exponent == (signBit - 1) >> mantissaBits)
    return mantissa ? notANumber : sign * infinity;
  if ((kind == Kind::Finite && magnitude == signBit - 1) ||
      (kind == Kind::UnsignedZero && code == signBit))
    return notANumber;
  const int digits = exponent == 0 ? mantissa * 2 : mantissa + (1 << mantissaBits);
  return sign * std::ldexp(digits, exponent - bias - mantissaBits);
}

double SmallFormat::lowest() const {
  if (kind == Kind::Unsigned || kind == Kind::PowerOfTwo) return decode(0);
  return kind == Kind::Signed ? -highest() - 1 : -highest();
}

double SmallFormat::highest() const {
  int code = (1 << (kind == Kind::Unsigned || kind == Kind::PowerOfTwo ? bits : bits - 1)) - 1;
  while (!std::isfinite(decode(code))) --code;
  return decode(code);
}

Expr roundTo(const SmallFormat& format, const Expr& value, SmallRounding rounding) {
  if (isInteger(format.carrier()))
    return cast(roundToInteger(format, value, rounding.saturate), format.carrier());
  if (format.kind == Kind::PowerOfTwo)
    return cast(roundToPowerOfTwo(format, value, rounding), Float32);
  return roundToFloat(format, value, rounding.saturate);
}

}  // namespace smalti::internal::inline ops
