#include "ops/library/common/scalar_functions.h"

#include <cmath>
#include <limits>
#include <numbers>

namespace smalti::internal::inline ops {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// `value` as a constant of the type of `like`.
Expr constantLike(const Expr& like, double value) { return realConstant(like.type(), value); }

/// log(1 + x), with the rounding of the sum divided out.
Expr logOnePlus(const Expr& x) {
  const Expr sum = x + 1.0;
  return where(equal(sum, 1.0) | equal(x, infinity), x, log(sum) * (x / (sum - 1.0)));
}

Expr withSignOf(const Expr& x, const Expr& magnitude) {
  return where(x < 0.0, -magnitude, magnitude);
}

Expr repeatedProduct(const Expr& base, int exponent) {
  if (exponent == 0) return constantLike(base, 1);
  const Expr root = repeatedProduct(base, exponent / 2);
  return exponent % 2 ? root * root * base : root * root;
}

Expr integerPower(const Expr& base, const Expr& exponent) {
  Expr result = constantLike(base, 1), square = base;
  for (int bit = 0; bit < 6; ++bit, square = square * square) {
    result = where(equal(exponent & (1 << bit), 0), result, result * square);
  }
  // Beyond these exponents only 1 and -1 neither overflow nor round to zero.
  return where(((exponent >= 0) & (exponent < 64)) | equal(abs(base), 1), result, 0);
}

}  // namespace

Expr abs(const Expr& x) { return isUnsigned(x.type()) ? x : apply(Op::Abs, {x}); }
Expr sqrt(const Expr& x) { return apply(Op::Sqrt, {x}); }
Expr exp(const Expr& x) { return apply(Op::Exp, {x}); }
Expr log(const Expr& x) { return apply(Op::Log, {x}); }
Expr tanh(const Expr& x) { return apply(Op::Tanh, {x}); }
Expr isNaN(const Expr& x) { return !equal(x, x); }

Expr isInfinite(const Expr& x, bool negative, bool positive) {
  return (boolean(negative) & equal(x, -infinity)) | (boolean(positive) & equal(x, infinity));
}

Expr sign(const Expr& x) { return where(x > 0, 1, isUnsigned(x.type()) ? x : where(x < 0, -1, x)); }

Expr flooredRemainder(const Expr& dividend, const Expr& divisor) {
  Expr rest = dividend % divisor;
  if (isUnsigned(rest.type())) return rest;
  const Expr opposed = ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0));
  Expr adjusted = where(opposed, rest + divisor, rest);
  if (!isFloat(rest.type())) return adjusted;
  return where(equal(rest, 0), where(divisor < 0, -0.0, constantLike(rest, 0)), adjusted);
}

Expr power(const Expr& base, const Expr& exponent) {
  constexpr int productLimit = 8;
  const double known = cast(exponent, ElementType::Float64).real().value_or(0.5);
  if (known >= 0 && known <= productLimit && known == std::floor(known)) {
    return repeatedProduct(base, static_cast<int>(known));
  }
  if (isFloat(base.type())) {
    return known == -1 ? 1.0 / base : apply(Op::Power, {base, cast(exponent, base.type())});
  }
  if (!isFloat(exponent.type())) return integerPower(base, cast(exponent, ElementType::Int64));
  // A float power may fall just short of the integer that it should be.
  const Expr real = cast(exponent, ElementType::Float64);
  const Expr inexact = apply(Op::Power, {cast(base, ElementType::Float64), real});
  return where(equal(real, apply(Op::Floor, {real})),
               integerPower(base, cast(real, ElementType::Int64)), cast(inexact, base.type()));
}

Expr tan(const Expr& x) { return apply(Op::Sin, {x}) / apply(Op::Cos, {x}); }
Expr asin(const Expr& x) { return atan(x / sqrt((1.0 - x) * (1.0 + x))); }
Expr acos(const Expr& x) { return atan(sqrt((1.0 - x) / (1.0 + x))) * 2.0; }

Expr atan(const Expr& x) {
  const Expr isSteep = abs(x) > 1.0;
  const Expr slope = where(isSteep, 1.0 / abs(x), abs(x));
  // The guess is within 0.005. Adding the tangent of the error cubes it: 4e-8, then 2e-23.
  Expr angle = slope / (slope * slope * 0.28 + 1.0);
  for (int step = x.type() == ElementType::Float64 ? 2 : 1; step > 0; --step) {
    const Expr tangent = tan(angle);
    angle = angle + (slope - tangent) / (slope * tangent + 1.0);
  }
  return withSignOf(x, where(isSteep, std::numbers::pi / 2 - angle, angle));
}

Expr sinh(const Expr& x) { return tanh(x) * cosh(x); }

Expr cosh(const Expr& x) {
  const Expr root = exp(abs(x) * 0.5);  // exp(x) overflows before cosh(x) does.
  return root * 0.5 * root + 0.5 / (root * root);
}

Expr asinh(const Expr& x) {
  const Expr size = abs(x);
  const Expr moderate = logOnePlus(size + x * x / (sqrt(x * x + 1.0) + 1.0));
  return withSignOf(x, where(size > 1e9, log(size) + std::numbers::ln2, moderate));
}

Expr acosh(const Expr& x) {
  const Expr moderate = logOnePlus(x - 1.0 + sqrt(x - 1.0) * sqrt(x + 1.0));
  return where(x > 1e9, log(x) + std::numbers::ln2, moderate);
}

Expr atanh(const Expr& x) { return withSignOf(x, logOnePlus(abs(x) * 2.0 / (1.0 - abs(x))) * 0.5); }

Expr sigmoid(const Expr& x) { return 1.0 / (exp(-x) + 1.0); }

Expr hardSigmoid(const Expr& x, double slope, double offset) {
  return minimum(maximum(x * slope + offset, 0.0), 1.0);
}

Expr softplus(const Expr& x) { return maximum(x, 0.0) + logOnePlus(exp(-abs(x))); }
Expr elu(const Expr& x, double alpha) { return where(x < 0.0, (exp(x) - 1.0) * alpha, x); }
Expr gelu(const Expr& x) {
  return x * 0.5 * (apply(Op::Erf, {x * (std::numbers::sqrt2 / 2)}) + 1.0);
}

Expr tanhGelu(const Expr& x) {
  const double scale = std::sqrt(2 / std::numbers::pi);
  return x * 0.5 * (tanh(x * (x * x * (0.044715 * scale) + scale)) + 1.0);
}

Expr shrink(const Expr& x, double bias, double threshold) {
  const Expr real = isFloat(x.type()) ? x : cast(x, ElementType::Float64);
  return cast(where(real < -threshold, real + bias, where(real > threshold, real - bias, 0.0)),
              x.type());
}

Expr cubicWeight(const Expr& distance, double coefficient) {
  const Expr x = abs(distance);
  const Expr near = (x * (coefficient + 2) - (coefficient + 3)) * x * x + 1.0;
  const Expr far = (((x - 5.0) * x + 8.0) * x - 4.0) * coefficient;
  return where(x <= 1.0, near, where(x < 2.0, far, 0.0));
}

}  // namespace smalti::internal::inline ops
