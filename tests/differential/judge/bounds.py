"""Interval arithmetic: for each element, every result that a correct engine may give."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import ml_dtypes
import numpy as np

from tests.differential.case import BOOL, FLOAT32, FLOAT64, is_float


@dataclass(frozen=True)
class Bounds:
    """Each element is from `low` to `high`, which for floats are float64.

    Where both are NaN the element must be NaN. From -inf to inf it may be anything, NaN too.
    `exact` says that all are known, and that no step on the way to them was approximate."""

    low: np.ndarray
    high: np.ndarray
    dtype: np.dtype
    exact: bool = False

    @staticmethod
    def of(array, dtype: np.dtype | None = None, exact: bool = True) -> "Bounds":
        dtype = np.asarray(array).dtype if dtype is None else dtype
        values = np.asarray(array).astype(FLOAT64 if is_float(dtype) else dtype)
        return Bounds(values, values, dtype, exact)

    @property
    def shape(self) -> tuple:
        return self.low.shape

    @property
    def known(self) -> np.ndarray:
        return np.asarray((self.low == self.high) | (self.low != self.low))

    @property
    def free(self) -> np.ndarray:
        if not is_float(self.dtype):
            return np.zeros(self.shape, bool)
        return (self.low == -np.inf) & (self.high == np.inf)

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(abs(self.low), abs(self.high))

    def spans(self, value: float) -> np.ndarray:
        return (self.low <= value) & (value <= self.high)

    def array(self) -> np.ndarray:
        """The elements in their own type, if they are known."""
        return self.low.astype(self.dtype)

    def map(self, function: Callable) -> "Bounds":
        """The result of a function that never decreases, such as one that only moves elements."""
        return replace(
            self, low=np.asarray(function(self.low)), high=np.asarray(function(self.high))
        )

    def freed(self, where: np.ndarray) -> "Bounds":
        if not np.any(where):
            return self
        least, most = range_of(self.dtype)
        low, high = np.where(where, least, self.low), np.where(where, most, self.high)
        return Bounds(low, high, self.dtype)

    def admits(self, array: np.ndarray) -> np.ndarray:
        if not is_float(self.dtype):
            return np.asarray((self.low <= array) & (array <= self.high))
        stored, values = self.map(lambda it: rounded(it, self.dtype)), array.astype(FLOAT64)
        return stored.spans(values) | (np.isnan(values) & (np.isnan(self.low) | self.free))


def range_of(dtype: np.dtype) -> np.ndarray:
    if is_float(dtype):
        return np.array([-np.inf, np.inf])
    if dtype == BOOL:
        return np.array([False, True])
    return np.array([ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max], dtype)


def unit(dtype: np.dtype) -> float:
    """The largest relative error of one rounding."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def tiny(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_subnormal)


def largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def working_type(dtype: np.dtype) -> np.dtype:
    """Sums and statistics of 16-bit floats are float32."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.asarray(values).astype(dtype).astype(FLOAT64)


def widen(x: Bounds, slack) -> Bounds:
    """x give or take `slack`, which changes no sign and causes no overflow."""
    top = largest(x.dtype)
    slack = np.nan_to_num(slack, posinf=0)
    low = np.where(x.low >= -top, np.maximum(x.low - slack, -top), x.low)
    high = np.where(x.high <= top, np.minimum(x.high + slack, top), x.high)
    low, high = (
        np.where(x.low >= 0, np.maximum(low, 0), low),
        np.where(x.high <= 0, np.minimum(high, 0), high),
    )
    return Bounds(low, high, x.dtype)


def loosen(x: Bounds, roundings: float = 0) -> Bounds:
    """x after that many roundings, and then either rounded to its type or kept wider, as it is in a
    fused multiply-add or in a kernel that computes 16-bit floats in float32."""
    if roundings:
        sizes = (np.where(np.isfinite(it), abs(it), 0) for it in (x.low, x.high))
        errors = [roundings * (unit(x.dtype) * it + tiny(x.dtype)) for it in sizes]
        x = Bounds(widen(x, errors[0]).low, widen(x, errors[1]).high, x.dtype)
    low, high = rounded(x.low, x.dtype), rounded(x.high, x.dtype)
    return Bounds(np.minimum(x.low, low), np.maximum(x.high, high), x.dtype)


def hull(candidates: list[np.ndarray], dtype: np.dtype) -> Bounds:
    """The least bounds that hold them all. If only some are NaN, anything may happen."""
    low, high = reduce(np.minimum, candidates), reduce(np.maximum, candidates)
    sometimes = np.isnan(low) & ~np.isnan(reduce(np.fmin, candidates))
    return Bounds(np.asarray(low), np.asarray(high), dtype).freed(sometimes)


def corners(function: Callable, a: Bounds, b: Bounds) -> Bounds:
    """The unrounded result of a function that is monotonic in each argument."""
    ends = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return hull(ends, a.dtype).freed(a.free | b.free)


def add(a: Bounds, b: Bounds) -> Bounds:
    return corners(np.add, a, b)


def subtract(a: Bounds, b: Bounds) -> Bounds:
    return corners(np.subtract, a, b)


def multiply(a: Bounds, b: Bounds) -> Bounds:
    if a is b:
        return corners(np.multiply, absolute(a), absolute(a)).freed(a.free)
    maybe_nan = (a.spans(0) & np.isinf(b.magnitude)) | (b.spans(0) & np.isinf(a.magnitude))
    return corners(np.multiply, a, b).freed(maybe_nan & ~(a.known & b.known))


def divide(a: Bounds, b: Bounds) -> Bounds:
    """The sign of a zero is not tracked, so of a quotient by one only 0 / 0 is known."""
    quotient = corners(np.divide, a, b)
    return quotient.freed(b.spans(0) & ~(np.isnan(quotient.low) & b.known))


def absolute(x: Bounds) -> Bounds:
    low = np.where(x.spans(0), 0, np.minimum(abs(x.low), abs(x.high)))
    return replace(x, low=low, high=np.asarray(x.magnitude)).freed(x.free)


def through(function: Callable, x: Bounds, *turns: float) -> Bounds:
    """The unrounded result of a function that is monotonic between the `turns`."""
    places = [x.low, x.high, *(np.clip(it, x.low, x.high) for it in turns)]
    return hull([function(it) for it in places], x.dtype).freed(x.free)


def quantum(values: np.ndarray) -> float:
    """The largest power of two of which all are multiples."""
    fractions, exponents = np.frexp(values[np.isfinite(values) & (values != 0)])
    digits = np.ldexp(fractions, 53).astype(np.int64)
    return float(np.ldexp((digits & -digits).astype(float), exponents - 53).min(initial=2.0**100))


def summed(
    function: Callable, terms: int, *operands: Bounds, start=0.0, spill: bool = False
) -> Bounds:
    """The result, unrounded, of a function that is linear in each operand: a sum of at most `terms`
    products, with coefficients of 0 or 1, added in any order.

    It is exact if every partial sum fits in the working type, even after a bias of `start`, which
    the caller adds. Otherwise it errs by at most one rounding for each term, relative to the sum of
    their magnitudes. With `spill`, the rounding errors of a typical result may reach any other, as
    they do in Winograd's algorithm."""
    dtype, working = operands[0].dtype, working_type(operands[0].dtype)
    wild = [~it.known & np.isinf(it.magnitude) for it in operands]
    radii = [
        np.where(it.known | w, 0, it.high / 2 - it.low / 2)
        for it, w in zip(operands, wild, strict=True)
    ]
    middles = [np.where(w, 0, it.low + r) for it, w, r in zip(operands, wild, radii, strict=True)]
    sizes = [np.where(np.isfinite(m), abs(m) + r, 0) for m, r in zip(middles, radii, strict=True)]
    centre, magnitude = np.asarray(function(*middles)), np.asarray(function(*sizes))

    def varied(others: list, changes: list) -> np.ndarray:
        """The sum over the operands of the function with that one changed."""
        chosen = [i for i, it in enumerate(changes) if it.any()]
        return sum(function(*others[:i], changes[i] * 1.0, *others[i + 1 :]) for i in chosen)

    free = varied([np.ones(it.shape) for it in operands], wild) > 0
    if any(np.isinf(it).any() for it in middles):  # Times a number that may be zero
        doubtful = [(it.spans(0) & ~it.known) * 1.0 for it in operands]
        free = free | (varied(doubtful, [np.isinf(it) for it in middles]) > 0)
    free = free | ~(magnitude * (1 + terms * unit(working)) < largest(working))
    if all(it.exact for it in operands) and not np.any(free):
        step = min(np.prod([quantum(it) for it in middles]), quantum(np.asarray(start)))
        peak = magnitude.max(initial=0) + np.max(np.abs(start), initial=0)
        if step >= tiny(working) and peak * unit(working) < step:
            return Bounds(centre, centre, dtype, exact=True)

    if spill and magnitude.any():
        magnitude = magnitude + np.median(magnitude[magnitude > 0])
    # The oracle's own sum of float64 errs as much. A folded scale rounds the weights once more.
    relative = (terms + 2) * unit(working) * (1 + (dtype == FLOAT64))
    relative += 2 * unit(dtype) * (len(operands) > 1)
    error = varied(sizes, radii) + relative * magnitude + terms * tiny(working)
    error = np.where(np.isfinite(centre), error, 0)
    low = centre - error
    if not spill and not any((it.low < 0).any() for it in operands):
        low = np.maximum(low, 0)
    return Bounds(np.asarray(low), np.asarray(centre + error), dtype).freed(free)


def total(x: Bounds, axes, keepdims: bool = True) -> Bounds:
    terms = int(np.prod([x.shape[axis] for axis in axes]))
    return summed(lambda it: it.sum(tuple(axes), keepdims=keepdims), terms, x)
