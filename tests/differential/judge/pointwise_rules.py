"""Rules for arithmetic, functions and casts."""

import math
from dataclasses import replace
from functools import reduce

import ml_dtypes
import numpy as np

from tests.differential.case import BOOL, FLOAT32, FLOAT64, FLOATS, STORED, is_float
from tests.differential.judge import bounds
from tests.differential.judge.bounds import Bounds, loosen, through, unit, widen
from tests.differential.judge.step import Step, rule

# The error of a function such as Tanh, in roundings of float32. docs/reference/numerics.md allows
# 8 units in the last place, and each of those is up to two roundings.
FUNCTION_ERROR = 16
# It gives float64's functions a relative error instead.
FLOAT64_ERROR, FLOAT64_POWER_ERROR = 1e-14, 1e-12

erf = np.vectorize(math.erf, otypes=[float])


@rule("Add Sub Sum Mean")
def add(step: Step, *inputs: Bounds) -> Bounds:
    if len(inputs) > 2 or step.operator == "Mean":
        ends = (
            np.stack(np.broadcast_arrays(*it))
            for it in zip(*((it.low, it.high) for it in inputs), strict=True)
        )
        stacked = Bounds(
            *ends, step.dtype
        )  # The standard lets each partial sum be rounded to the type
        result = bounds.total(stacked, [0], keepdims=False)
        magnitude = np.nan_to_num(stacked.magnitude, posinf=0).sum(0)
        slack = len(inputs) * unit(step.dtype) * magnitude
        result = Bounds(result.low - slack, result.high + slack, step.dtype).freed(
            magnitude > bounds.largest(step.dtype)
        )
        return loosen(result.map(lambda it: it / len(inputs) if step.operator == "Mean" else it), 2)
    combine = bounds.subtract if step.operator == "Sub" else bounds.add
    result = reduce(combine, inputs)
    settled = step.settle(result, *inputs)
    if step.terms and not settled.exact:
        settled = loosen(
            reduce(combine, [step.as_bias(it) if it.exact else it for it in inputs]), 2
        )
    # A mask such as -3.4e38 swallows a score whole, however the sum is ordered.
    swallowed = result.known & reduce(
        np.logical_or, [abs(result.low) == it.magnitude for it in inputs]
    )
    swallowed &= step.dtype != FLOAT64 and not settled.exact
    kept = loosen(result)
    low, high = (
        np.where(swallowed, kept.low, settled.low),
        np.where(swallowed, kept.high, settled.high),
    )
    return replace(settled, low=low, high=high)


@rule("Mul")
def multiply(step: Step, a: Bounds, b: Bounds) -> Bounds:
    result = step.settle(bounds.multiply(a, b), a, b)
    if not step.terms or result.exact:
        return result
    # With a scale folded into the weights, each subnormal term is rounded after the scaling. The
    # power of two that keeps the largest scale under 1 is applied last, and enlarges that error.
    scale = max([0.5, *(it.magnitude.max(initial=0) for it in (a, b) if it.exact)])
    return widen(result, step.terms * bounds.tiny(bounds.working_type(step.dtype)) * 2 * scale)


@rule("Div Reciprocal")
def divide(step: Step, *inputs: Bounds) -> Bounds:
    a, b = (Bounds.of(1, step.dtype), *inputs)[-2:]
    return step.settle(bounds.divide(a, b), a, b, roundings=4)


@rule("Sqrt")
def root(step: Step, x: Bounds) -> Bounds:
    return step.settle(through(np.sqrt, x), x, roundings=4)


@rule("Mod")
def remainder(step: Step, a: Bounds, b: Bounds) -> Bounds:
    values = np.fmod(a.low, b.low) if step.get("fmod", 0) else np.mod(a.low, b.low)
    result = Bounds.of(bounds.rounded(values, a.dtype), a.dtype, a.exact and b.exact)
    return result.freed(~(a.known & b.known))


@rule("PRelu LeakyRelu")
def leak(step: Step, x: Bounds, slope: Bounds | None = None) -> Bounds:
    factor = slope or Bounds.of(step.get("alpha", 0.01), x.dtype)
    result = through(lambda it: np.where(it < 0, it * factor.low, it), x, 0)
    return loosen(result, 2)


def approximate(result: Bounds, cancelled=0) -> Bounds:
    """A function's result. `cancelled` is the size of what its formula subtracts, such as the 1 of
    exp(x) - 1, whose rounding errors remain however small the difference."""
    error = FLOAT64_ERROR if result.dtype == FLOAT64 else FUNCTION_ERROR * unit(FLOAT32)
    error += 3 * unit(result.dtype)
    slack = np.nan_to_num(error * cancelled, posinf=0)
    result = replace(result, low=result.low - slack, high=result.high + slack)
    return loosen(result, error / unit(result.dtype))


def exponent(x: Bounds) -> Bounds:
    """An argument that is multiplied by log2(e), or by some other constant, before it is used."""
    return replace(loosen(replace(x, dtype=bounds.working_type(x.dtype)), 2), dtype=x.dtype)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, x)


def exponential(x: Bounds) -> Bounds:
    return approximate(through(np.exp, exponent(x)))


def logarithm(x: Bounds) -> Bounds:
    return approximate(through(np.log, x))


MONOTONIC = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Erf": erf,
    "Log": np.log,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Tanh": np.tanh,
}


@rule(" ".join(MONOTONIC))
def monotonic(step: Step, x: Bounds) -> Bounds:
    result = approximate(through(MONOTONIC[step.operator], x))
    return (
        result.map(lambda it: it.clip(-1, 1)).freed(x.free) if step.operator == "Tanh" else result
    )


@rule("Cosh Exp Sinh")
def grow(step: Step, x: Bounds) -> Bounds:
    return approximate(through(getattr(np, step.operator.lower()), exponent(x), 0))


@rule("Cos Sin Tan")
def wave(step: Step, x: Bounds) -> Bounds:
    return approximate(through(getattr(np, step.operator.lower()), x)).freed(~x.known)


@rule("Sigmoid")
def logistic(step: Step, x: Bounds) -> Bounds:
    # In the formula exp(-x) overflows, and gives zero for a subnormal. After a 16-bit product,
    # a GPU computes SiLU as x * (1 + tanh(x / 2)) / 2, with a tanh of 11 bits.
    slack = float(np.finfo(bounds.working_type(x.dtype)).smallest_normal)
    slack += 2**-11 * (x.dtype.itemsize == 2 and step.terms > 0)
    return widen(approximate(through(sigmoid, exponent(x))), slack).freed(x.free)


@rule("Celu Elu Selu Softplus HardSigmoid")
def cancelling(step: Step, x: Bounds) -> Bounds:
    if step.operator == "Softplus":
        return approximate(through(softplus, x), 1)
    if step.operator == "HardSigmoid":
        alpha, beta = step.get("alpha", 0.2), step.get("beta", 0.5)
        return approximate(through(lambda it: (alpha * it + beta).clip(0, 1), x), beta)
    selu = step.operator == "Selu"
    alpha, gamma = (
        step.get("alpha", 1.6732632 if selu else 1.0),
        step.get("gamma", 1.050701 if selu else 1.0),
    )
    width = alpha if step.operator == "Celu" else 1
    result = through(lambda it: gamma * np.where(it > 0, it, alpha * np.expm1(it / width)), x)
    return approximate(result, alpha * gamma * (x.low <= 0))


@rule("Gelu HardSwish Mish Swish SwiGLU")
def gated(step: Step, x: Bounds, linear: Bounds | None = None) -> Bounds:
    """x times a gate from 0 to 1, whose error is not relative to itself."""
    gates = {
        "Gelu": lambda it: (1 + erf(it / 2**0.5)) / 2,
        "HardSwish": lambda it: (it / 6 + 0.5).clip(0, 1),
        "Mish": lambda it: np.tanh(softplus(it)),
    }
    gate = gates.get(step.operator, lambda it: sigmoid(step.get("alpha", 1.0) * it))
    if step.get("approximate") == "tanh":
        gate = lambda it: (1 + np.tanh((2 / np.pi) ** 0.5 * (it + 0.044715 * it**3))) / 2  # noqa: E731
    # Far from zero, every formula's gate is exactly 0 or 1.
    result = loosen(bounds.multiply(x, approximate(through(gate, x), x.high > -200)), 2)
    result = result.freed(x.low == -np.inf)  # NaN by the formula, and 0 in the limit
    return loosen(bounds.multiply(result, linear), 2) if linear else result


@rule("Shrink ThresholdedRelu")
def threshold(step: Step, x: Bounds) -> Bounds:
    if step.operator == "Shrink":
        edge, bias = step.get("lambd", 0.5), step.get("bias", 0.0)
        values = np.where(abs(x.low) > edge, x.low - np.sign(x.low) * bias, 0)
    else:
        edge = step.get("alpha", 1.0)
        values = np.where(x.low > edge, x.low, 0)
    # An attribute may be compared as it is, or in the input's type.
    doubt = ~x.known | (abs(x.low) == bounds.rounded(edge, x.dtype)) & (abs(x.low) != edge)
    return loosen(Bounds.of(values, x.dtype)).freed(doubt | np.isnan(x.low))


@rule("Pow")
def power(step: Step, x: Bounds, y: Bounds) -> Bounds:
    exponents = y.low.astype(FLOAT64)
    result = through(lambda it: np.float_power(it, exponents), x, 0)
    # The sign of a zero is not tracked. An exponent of another type may be converted to the base's.
    doubt = ~y.known | (x.spans(0) & (exponents < 0))
    doubt |= (bounds.rounded(exponents, bounds.working_type(x.dtype)) != exponents) & ~np.isnan(
        exponents
    )
    doubt |= x.spans(1) & ~x.known & np.isnan(exponents)  # Only 1 to the power of NaN is a number
    if x.dtype == FLOAT64:
        result = loosen(result, FLOAT64_POWER_ERROR / unit(FLOAT64))
    return approximate(result).freed(doubt)


def converted(step: Step, x: Bounds) -> Bounds:
    """To a type of less than 16 bits, whose rounding and saturation the reference knows."""
    ends = [step.evaluate({step.node.input[0]: it.astype(x.dtype)})[0] for it in (x.low, x.high)]
    result = bounds.hull([it.astype(FLOAT64) for it in ends], FLOAT64)
    doubt = x.free | result.free
    if "float8" not in step.dtype.name:  # The others have no NaN
        doubt |= np.isnan(x.low)
    if "e8m0" in step.dtype.name:  # It has no sign, and the reference misreads a subnormal
        doubt |= x.low < np.finfo(FLOAT32).smallest_normal
        doubt |= np.isinf(x.high)  # Nor does it saturate an infinity, as the specification does
    return replace(result, dtype=step.dtype, exact=x.exact).freed(doubt)


@rule("Cast CastLike")
def cast(step: Step, x: Bounds, like: Bounds | None = None) -> Bounds:
    dtype = step.dtype
    if dtype == BOOL:
        surely, possibly = ~x.spans(0), (x.low != 0) | (x.high != 0)
        return Bounds(np.asarray(surely), np.asarray(possibly), BOOL, x.exact)
    if is_float(dtype) and dtype not in STORED:
        return converted(step, x)
    if dtype in FLOATS:
        wide = replace(x.map(lambda it: it.astype(FLOAT64)), dtype=dtype)
        # A wide type may pass through float32 on its way to 16 bits.
        twice = wide.map(lambda it: bounds.rounded(it, bounds.working_type(dtype)))
        result = replace(
            bounds.hull([wide.low, wide.high, twice.low, twice.high], dtype).freed(x.free),
            exact=x.exact,
        )
        stored = result.map(lambda it: bounds.rounded(it, dtype))
        if (
            x.exact
            and stored.known.all()
            and (step.as_written or np.array_equal(stored.low, wide.low, equal_nan=True))
        ):
            return replace(stored, exact=True)
        return loosen(result, x.dtype.itemsize == 8 and not is_float(x.dtype))
    if not is_float(x.dtype):  # Integers wrap round
        return Bounds.of(x.low.astype(dtype), dtype, x.exact).freed(~x.known)
    # A float that the type cannot hold gives an undefined result.
    limits = ml_dtypes.iinfo(dtype)
    fits = (x.low >= float(limits.min)) & (x.high < float(limits.max + 1))
    if limits.bits < 8:  # The text rounds these to even, and the reference truncates them
        fits &= x.known & (x.low == np.trunc(x.low))
    whole = x.map(lambda it: np.where(fits, it, 0).astype(dtype))
    return replace(whole, dtype=dtype).freed(~fits)
