"""The numbers in a tensor, in one of several styles."""

import ml_dtypes
import numpy as np

from tests.differential.case import BOOL, STRING, is_float

WORDS = np.array(["", "a", "A", "a b", " b  c ", "née", "日本", "x,y,,z", "10"], object)


def normal(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    return random.normal(size=size)


def whole(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    """Small integers: sums and products of them are exact, and many of them are equal."""
    top = random.choice([1, 3, 9, 100])
    return random.integers(-top * random.integers(2), top + 1, size).astype(float)


def quarters(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    return random.integers(-16, 17, size) / 4


def offset(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    """Far from zero and close together, so that a careless variance cancels."""
    return random.choice([-1, 1]) * 2.0 ** (ml_dtypes.finfo(dtype).nmant * 0.6) + random.normal(
        size=size
    )


def scaled(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    """All of one magnitude, which may be any from the subnormals to the edge of overflow."""
    limits = ml_dtypes.finfo(dtype)
    low, high = limits.minexp, limits.maxexp
    exponent = random.choice([low - 3, low + 1, low // 2, -10, 4, 7, high // 2, high - 3])
    return np.ldexp(random.normal(size=size).clip(-7, 7), exponent)


def wide(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    limits = ml_dtypes.finfo(dtype)
    exponents = random.integers(limits.minexp - limits.nmant, limits.maxexp, size)
    return np.ldexp(random.uniform(-1, 1, size), exponents)


def spiked(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    """Ordinary numbers, but for one or two that are huge or not finite."""
    values = random.normal(size=size)
    huge = min(float(ml_dtypes.finfo(dtype).max) / 64, random.choice([1e8, 1e20, 1e36]))
    spikes = random.choice([huge, -huge, np.inf, -np.inf, np.nan], min(size, random.integers(1, 3)))
    values[random.integers(max(size, 1), size=spikes.size)] = spikes
    return values


def edges(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    limits = ml_dtypes.finfo(dtype)
    ends = (limits.max, limits.smallest_normal, limits.smallest_subnormal, limits.eps)
    below_half = 0.5 - float(limits.eps) / 4
    special = [
        *map(float, ends),
        0,
        0,
        0.5,
        below_half,
        1,
        1,
        1.5,
        2.5,
        88.5,
        2**31,
        np.inf,
        np.nan,
    ]
    values = random.choice(special, size) * random.choice([-1, 1], size)
    return np.where(
        random.random(size) < random.choice([0.1, 0.9]), values, random.normal(size=size)
    )


ORDINARY = (normal, normal, whole, quarters)
EXACT = (whole, whole, quarters)
EXTREME = (normal, whole, offset, scaled, scaled, wide, spiked, edges, edges)


def integers(random: np.random.Generator, dtype: np.dtype, size: int, extreme: bool) -> np.ndarray:
    limits = ml_dtypes.iinfo(dtype)
    if not extreme or limits.bits < 8:
        return random.integers(max(limits.min, -9), min(limits.max, 9) + 1, size).astype(dtype)
    anything = random.integers(limits.min, limits.max, size, dtype, endpoint=True)
    ends = np.array([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], dtype)
    return np.where(random.random(size) < 0.3, random.choice(ends, size), anything)


def draw(random: np.random.Generator, dtype: np.dtype, shape: tuple, styles: tuple) -> np.ndarray:
    size = int(np.prod(shape))
    style = styles[random.integers(len(styles))]
    if dtype == BOOL:
        values = random.random(size) < random.choice([0.1, 0.5, 0.9])
    elif dtype == STRING:
        values = random.choice(WORDS, size)
    elif is_float(dtype):
        values = style(random, dtype, size).astype(dtype)
    else:
        values = integers(random, dtype, size, style not in ORDINARY)
    return values.reshape(shape)
