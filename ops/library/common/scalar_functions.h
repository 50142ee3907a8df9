#pragma once

// Functions of one element that are not operations of the expression language.

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

Expr abs(const Expr& x);
Expr sqrt(const Expr& x);
Expr exp(const Expr& x);
Expr log(const Expr& x);
Expr tanh(const Expr& x);
Expr isNaN(const Expr& x);
Expr isInfinite(const Expr& x, bool negative, bool positive);
Expr sign(const Expr& x);
/// Has the divisor's sign, as in Python.
Expr flooredRemainder(const Expr& dividend, const Expr& divisor);
/// Of the base's type; the exponent may have any.
Expr power(const Expr& base, const Expr& exponent);

Expr tan(const Expr& x);
Expr asin(const Expr& x);
Expr acos(const Expr& x);
Expr atan(const Expr& x);
Expr sinh(const Expr& x);
Expr cosh(const Expr& x);
Expr asinh(const Expr& x);
Expr acosh(const Expr& x);
Expr atanh(const Expr& x);

Expr sigmoid(const Expr& x);
Expr hardSigmoid(const Expr& x, double slope, double offset);
Expr softplus(const Expr& x);
Expr elu(const Expr& x, double alpha);
Expr gelu(const Expr& x);
Expr tanhGelu(const Expr& x);
Expr shrink(const Expr& x, double bias, double threshold);

/// Keys' cubic interpolation kernel at a distance.
Expr cubicWeight(const Expr& distance, double coefficient);

}  // namespace smalti::internal::inline ops
