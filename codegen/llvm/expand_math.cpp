#include "codegen/llvm/expand_math.h"

#include <cfloat>
#include <cmath>
#include <numbers>

#include "ops/expr/expr_walk.h"

namespace smalti::internal::codegen::ir {
namespace {

using Coefficients = std::vector<double>;

/// The fields of a float type, and constants of it and of the unsigned type of its width.
struct Format {
  explicit Format(const Expr& value) : type(value.type()) {}

  Expr real(double value) const { return realConstant(type, value); }
  Expr word(int64_t value) const { return integerConstant(wordType, value); }
  Expr bitsOf(const Expr& value) const { return bitcast(value, wordType); }
  Expr fromBits(const Expr& bits) const { return bitcast(bits, type); }
  Expr signOf(const Expr& value) const { return bitsOf(value) & bitsOf(real(-0.0)); }
  Expr flipSign(const Expr& value, const Expr& sign) const {
    return fromBits(apply(Op::Xor, {bitsOf(value), sign}));
  }
  Expr left(const Expr& bits, int count) const { return apply(Op::ShiftLeft, {bits, word(count)}); }
  Expr right(const Expr& bits, int count) const {
    return apply(Op::ShiftRight, {bits, word(count)});
  }

  /// x - n ln 2, for a whole n.
  Expr lessLn2Times(const Expr& n, const Expr& x) const {
    return multiplyAdd(n, real(-ln2Low), multiplyAdd(n, real(-ln2High), x));
  }

  ElementType type;
  bool single = type == ElementType::Float32;
  ElementType wordType = single ? ElementType::UInt32 : ElementType::UInt64;
  int fractionBits = single ? 23 : 52;
  int bias = single ? 127 : 1023;
  /// Added to a small number, this rounds it to an integer, which the sum's low bits then hold.
  double rounder = std::ldexp(1.5, fractionBits);
  /// ln 2 in two parts, the first so short that its product with an exponent is exact.
  double ln2High = single ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  double ln2Low = single ? std::numbers::ln2 - ln2High : 0x1.a39ef35793c76p-33;
};

Expr absolute(const Expr& x) { return apply(Op::Abs, {x}); }
Expr nearest(const Expr& x) { return apply(Op::RoundEven, {x}); }
Expr clamp(const Expr& x, double low, double high) { return minimum(maximum(x, low), high); }

/// The constant coefficient comes first.
Expr polynomial(const Expr& x, const Coefficients& coefficients) {
  const Format format(x);
  Expr sum = format.real(coefficients.back());
  for (size_t i = coefficients.size() - 1; i-- > 0;) {
    sum = multiplyAdd(sum, x, format.real(coefficients[i]));
  }
  return sum;
}

/// 1, ratio(1), ratio(1) * ratio(2) and so on.
Coefficients series(int terms, const std::function<double(int)>& ratio) {
  Coefficients coefficients{1.0};
  for (int n = 1; n < terms; ++n) coefficients.push_back(coefficients.back() * ratio(n));
  return coefficients;
}

/// x * P(x^2) / Q(x^2) up to `limit`, and from there on plus or minus one.
Expr saturatingRatio(const Expr& x, double limit, const Coefficients& p, const Coefficients& q) {
  const Expr square = x * x;
  const Expr ratio = x * polynomial(square, p) / polynomial(square, q);
  return clamp(where(square > limit * limit, x, ratio), -1, 1);
}

/// For r within ln 2 / 2 of zero.
Expr exponentialNearZero(const Expr& r) {
  if (!Format(r).single) return polynomial(r, series(14, [](int k) { return 1.0 / k; }));
  // This and the other Float32 tables are fitted for the least relative error.
  return polynomial(r, {1, 0.999999702, 0.499991477, 0.166676372, 0.0418981202, 0.00829029363});
}

/// e^x, or 2^x. With x = n ln 2 + r, that is 2^n e^r.
Expr exponential(const Expr& value, bool baseTwo = false) {
  const Format format(value);
  const double unit = baseTwo ? 1 : std::numbers::ln2;
  const Expr x =
      clamp(value, -(format.bias + format.fractionBits + 1) * unit, (format.bias + 2) * unit);
  const Expr rounder = format.real(format.rounder + 2 * format.bias);
  const Expr rounded = multiplyAdd(x, format.real(1 / unit), rounder);
  const Expr n = rounded - rounder;
  const Expr r = baseTwo ? (x - n) * std::numbers::ln2 : format.lessLn2Times(n, x);
  // 2^n comes as two factors, since it may be out of range when the result is not.
  const Expr exponents = format.bitsOf(rounded);
  const Expr first = format.right(exponents, 1);
  return exponentialNearZero(r) * format.fromBits(format.left(first, format.fractionBits)) *
         format.fromBits(format.left(exponents - first, format.fractionBits));
}

/// A cheaper 2^boost e^value, for a result of at most 2^(bias + 1). The power of two is one factor,
/// so the last half step at either end of the normal numbers gives zero or infinity.
Expr normalExponential(const Expr& value, bool splitLn2, int boost = 0) {
  const Format format(value);
  const Expr x = maximum(value, -(format.bias + boost) * std::numbers::ln2);
  const Expr rounder = format.real(format.rounder + format.bias + boost);
  const Expr rounded = multiplyAdd(x, format.real(std::numbers::log2e), rounder);
  const Expr n = rounded - rounder;
  const Expr r =
      splitLn2 ? format.lessLn2Times(n, x) : multiplyAdd(n, format.real(-std::numbers::ln2), x);
  return exponentialNearZero(r) *
         format.fromBits(format.left(format.bitsOf(rounded), format.fractionBits));
}

/// A logarithm in two parts: x = 2^exponent * e^rest, with `rest` within ln 2 / 2 of zero. The
/// exponent is an infinity or NaN where the logarithm is.
struct Logarithm {
  Expr exponent;
  Expr rest;
};

Logarithm splitLogarithm(const Expr& x, int terms) {
  const Format format(x);
  const Expr subnormal = x < std::ldexp(1.0, 1 - format.bias);
  const Expr normal = where(subnormal, x * std::ldexp(1.0, format.fractionBits), x);
  // The offset moves the step between exponents from 1 to the root of one half.
  const Expr root = format.bitsOf(format.real(std::numbers::sqrt2 / 2));
  const Expr bits = format.bitsOf(normal) + (format.bitsOf(format.real(1)) - root);
  const Expr fraction = bits & format.word((int64_t{1} << format.fractionBits) - 1);
  const Expr field = format.right(bits, format.fractionBits);
  const Expr exponent =
      format.fromBits(field | format.bitsOf(format.real(format.rounder))) -
      where(subnormal, format.real(format.rounder + format.bias + format.fractionBits),
            format.real(format.rounder + format.bias));
  // log(1 + f) = 2 atanh(s) = f - s (f - 2 s^2 / 3 - 2 s^4 / 5 - ...), with s = f / (2 + f).
  const Expr f = format.fromBits(fraction + root) - 1.0;
  const Expr s = f / (f + 2.0);
  Coefficients tail;
  for (int n = 1; n <= terms; ++n) tail.push_back(-2.0 / (2 * n + 1));
  const Expr rest = multiplyAdd(-s, multiplyAdd(s * s, polynomial(s * s, tail), f), f);
  const Expr notPositive = where(equal(x, 0.0), format.real(-INFINITY), format.real(NAN));
  return {where(x > 0.0, where(x < INFINITY, exponent, x), notPositive), rest};
}

Expr logarithm(const Expr& x) {
  const Format format(x);
  const auto [exponent, rest] = splitLogarithm(x, format.single ? 4 : 10);
  return multiplyAdd(exponent, format.real(format.ln2High),
                     multiplyAdd(exponent, format.real(format.ln2Low), rest));
}

/// x = quadrant * pi / 2 + angle, modulo a turn.
struct Reduced {
  Expr quadrant;
  Expr angle;
};

/// Multiplies x by 2 / pi piece by piece, in Float64. Each product is exact, so whole turns can be
/// dropped from it, however large x is.
Reduced reduceAngle(const Expr& value) {
  constexpr int32_t twoOverPi[] = {
      0xA2F983, 0x6E4E44, 0x1529FC, 0x2757D1, 0xF534DD, 0xC0DB62, 0x95993C, 0x439041,
      0xFE5163, 0xABDEBB, 0xC561B7, 0x246E3A, 0x424DD2, 0xE00649, 0x2EEA09, 0xD1921C,
      0xFE1DEB, 0x1CB129, 0xA73EE8, 0x8235F5, 0x2EBB44, 0x84E99C, 0x7026B4, 0x5F7E41,
      0x3991D6, 0x398353, 0x39F49C, 0x845F8B, 0xBDF928, 0x3B1FF8, 0x97FFDE, 0x05980F,
      0xEF2F11, 0x8B5A0A, 0x6D1F6D, 0x367ECF, 0x27CB09, 0xB74F46, 0x3F669E, 0x5FEA2D,
      0x7527BA, 0xC7EBE5, 0xF17B3D, 0x0739F7, 0x8A5292, 0xEA6BFB, 0x5FB11F, 0x8D5D08};
  const bool single = Format(value).single;
  const Expr x = cast(value, ElementType::Float64);
  const Format format(x);
  const Expr high = format.fromBits(format.bitsOf(x) & format.word(-(int64_t{1} << 27)));
  Exprs parts = single ? Exprs{x} : Exprs{high, x - high};
  Expr quadrant = 0.0;
  Expr fraction = 0.0;
  Expr lost = 0.0;  // To rounding; only a Float64 would miss it
  for (size_t i = 0; i < (single ? 8 : std::size(twoOverPi)); ++i) {
    for (Expr& part : parts) {
      part = part * 0x1p-24;
      const Expr product = part * static_cast<double>(twoOverPi[i]);
      const Expr term = product - nearest(product * 0.25) * 4.0;
      const Expr sum = fraction + term;
      const Expr added = sum - fraction;
      lost = lost + ((fraction - (sum - added)) + (term - added));
      quadrant = quadrant + nearest(sum);
      fraction = sum - nearest(sum);
    }
  }
  const Expr angle =
      cast((single ? fraction : fraction + lost) * (std::numbers::pi / 2), value.type());
  return {cast(quadrant, value.type()), where(absolute(value) < 0.75, value, angle)};
}

/// sin(x + quarterTurns * pi / 2).
Expr sine(const Expr& x, int quarterTurns) {
  const Format format(x);
  const auto [quadrant, angle] = reduceAngle(x);
  const int terms = format.single ? 5 : 9;
  const Expr square = angle * angle;
  const Expr sin =
      angle * polynomial(square, series(terms, [](int n) { return -1.0 / (2 * n * (2 * n + 1)); }));
  const Expr cos =
      polynomial(square, series(terms + 1, [](int n) { return -1.0 / (2 * n * (2 * n - 1)); }));
  const Expr turns = format.bitsOf(quadrant + (format.rounder + quarterTurns));
  const Expr result = where(equal(turns & format.word(1), format.word(0)), sin, cos);
  return where(equal(turns & format.word(2), format.word(0)), result, -result);
}

Expr hyperbolicTangent(const Expr& x) {
  const Format format(x);
  if (format.single) {
    return saturatingRatio(x, 9.01, {1, 0.133833274, 0.00349821872, 2.06484037e-05, 1.34018538e-08},
                           {1, 0.467166483, 0.0258872528, 0.000328976428, 7.79740844e-07});
  }
  const Expr sinh =
      x * polynomial(x * x, series(9, [](int n) { return 1.0 / (2 * n * (2 * n + 1)); }));
  const Expr far = 1.0 - 2.0 / (exponential(absolute(x) * 2.0) + 1.0);
  return where(absolute(x) < 0.6, sinh / apply(Op::Sqrt, {sinh * sinh + 1.0}),
               format.flipSign(far, format.signOf(x)));
}

Expr errorFunction(const Expr& x) {
  if (Format(x).single) {
    return saturatingRatio(
        x, 3.92,
        {1.12837923, 0.189880818, 0.0526794568, 0.00374288764, 0.000284339039, 2.05385822e-06},
        {1, 0.501610458, 0.113891892, 0.0149241043, 0.00115694117, 3.81020036e-05});
  }
  // The series of erf(x) e^(x^2) has no negative term, so nothing cancels.
  const Expr square = x * x;
  const Expr sum = polynomial(square, series(104, [](int n) { return 2.0 / (2 * n + 1); }));
  const Expr near = x * (2 * std::numbers::inv_sqrtpi) * sum * exponential(-square);
  return clamp(where(square > 36.0, x, near), -1, 1);
}

/// GELU divides by the root of two. To multiply instead costs half a unit in the last place, which
/// erf does not magnify.
Expr withoutDivision(const Expr& x) {
  const double divisor = x.op() == Op::Divide ? x.operand(1).real().value_or(0) : 0;
  return divisor >= 1 && divisor <= 2 ? x.operand(0) * (1 / divisor) : x;
}

/// The exponents that models use, where a few operations are as accurate.
Expr powerByConstant(const Expr& x, double y) {
  const Format format(x);
  if (y == 0) return format.real(1);
  if (y == 1) return x;
  if (y == 2) return x * x;
  if (y == 3) return x * x * x;
  if (y == 4) return (x * x) * (x * x);
  if (y == -1) return 1.0 / x;
  if (y != 0.5 && y != -0.5) return {};
  const Expr root = absolute(where(equal(x, -INFINITY), x, apply(Op::Sqrt, {x})));
  return y > 0 ? root : 1.0 / root;
}

/// Refines `general`, which is x^y for x >= 0, to be exact where the result is a small integer
/// power that a Float64 can hold. Powers of integer tensors depend on that.
Expr exactWhereWhole(const Expr& x, const Expr& y, const Expr& general) {
  const Expr count = cast(absolute(y), ElementType::UInt32);
  Expr factor = x;
  Expr product = 1.0;
  for (int bit = 1; bit < 64; bit *= 2) {
    product = where(equal(count & bit, 0), product, product * factor);
    factor = factor * factor;
  }
  const Expr usable =
      equal(nearest(y), y) & (absolute(y) < 64.0) & (product <= DBL_MAX) & (product >= DBL_MIN);
  return where(usable, where(y < 0.0, 1.0 / product, product), general);
}

Expr power(const Expr& x, const Expr& y) {
  if (y.real()) {
    if (Expr simple = powerByConstant(x, *y.real()); simple.defined()) return simple;
  }
  const Format format(x);
  // The logarithm's error is multiplied by y, so it needs the wider type.
  const Expr wideX = cast(absolute(x), ElementType::Float64);
  const Expr wideY = cast(y, ElementType::Float64);
  const auto [exponent, rest] = splitLogarithm(wideX, format.single ? 6 : 10);
  Expr size = exponential(wideY * (rest * std::numbers::log2e + exponent), true);
  size = format.single ? cast(size, format.type) : exactWhereWhole(wideX, wideY, size);
  const Expr whole = equal(nearest(y), y);
  const Expr odd = whole & !equal(nearest(y * 0.5), y * 0.5);
  Expr result = where(odd, format.flipSign(size, format.signOf(x)), size);
  result = where((x < 0.0) & (x > -INFINITY) & !whole, format.real(NAN), result);
  const Expr one = equal(y, 0.0) | equal(x, 1.0) | (equal(x, -1.0) & equal(absolute(y), INFINITY));
  return where(one, format.real(1), result);
}

Expr expandMathNode(const Expr& node) {
  switch (node.op()) {
    case Op::Exp: return exponential(node.operand(0));
    case Op::Exp2: return exponential(node.operand(0), true);
    case Op::Log: return logarithm(node.operand(0));
    case Op::Sin: return sine(node.operand(0), 0);
    case Op::Cos: return sine(node.operand(0), 1);
    case Op::Tanh: return hyperbolicTangent(node.operand(0));
    case Op::Erf: return errorFunction(withoutDivision(node.operand(0)));
    case Op::Power: return power(node.operand(0), node.operand(1));
    default: return node;
  }
}

}  // namespace

Expr softmaxWeight(const Expr& difference) {
  return normalExponential(difference, false, Format(difference).fractionBits + 2);
}

Expr exponentialOfLogistic(const Expr& node) {
  if (node.op() != Op::Divide || node.operand(0).real() != 1 || node.operand(1).op() != Op::Add)
    return {};
  for (const int side : {0, 1}) {
    const Exprs& terms = node.operand(1).operands();
    if (terms[side].op() == Op::Exp && terms[1 - side].real() == 1) return terms[side];
  }
  return {};
}

bool isMathFunction(Op op) { return op == Op::Power || (op >= Op::Exp && op <= Op::Erf); }

bool expandsThroughFloat64(const Expr& node) {
  if (node.op() != Op::Power) return node.op() == Op::Sin || node.op() == Op::Cos;
  const auto exponent = node.operand(1).real();
  return !exponent || !powerByConstant(node.operand(0), *exponent).defined();
}

Expr expandMath(const Expr& root, const std::function<bool(const Expr&)>& keep) {
  const auto expands = [&](const Expr& node) {
    return isMathFunction(node.op()) && !(keep && keep(node));
  };
  // Where its exponential is not a normal number, a sigmoid is one or subnormal.
  const Expr shortened = rewrite(root, [&](const Expr& node) {
    const Expr power = exponentialOfLogistic(node);
    if (!power.defined() || !expands(power)) return node;
    const double largest = (Format(node).bias + 1) * std::numbers::ln2;
    return 1.0 / (normalExponential(minimum(power.operand(0), largest), true) + 1.0);
  });
  return rewrite(shortened,
                 [&](const Expr& node) { return expands(node) ? expandMathNode(node) : node; });
}

}  // namespace smalti::internal::codegen::ir
