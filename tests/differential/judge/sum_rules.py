"""Rules for reductions, softmax and norms."""

from dataclasses import replace

import numpy as np

from tests.differential.case import FLOAT32
from tests.differential.judge import bounds
from tests.differential.judge.bounds import Bounds, loosen, through, total, unit, widen
from tests.differential.judge.exact_rules import as_rows, greatest
from tests.differential.judge.pointwise_rules import approximate, logarithm
from tests.differential.judge.step import Step, rule


def working(x: Bounds) -> Bounds:
    return replace(x, dtype=bounds.working_type(x.dtype))


def stored(step: Step, x: Bounds, roundings: float = 2) -> Bounds:
    """The end of a computation in the working type."""
    return step.settle(replace(x, dtype=step.dtype), x, roundings=roundings)


def quotient(step: Step, x: Bounds, count) -> Bounds:
    """A mean, which is exact only if nothing is lost: it may multiply by a rounded reciprocal."""
    result = x.map(lambda it: it / count)
    fits = np.array_equal(bounds.rounded(result.low, step.dtype), result.low, equal_nan=True)
    return stored(step, replace(result, exact=x.exact and fits), 3)


def times(a: Bounds, b: Bounds) -> Bounds:
    return loosen(bounds.multiply(a, b), 2)


def plus(a: Bounds, b: Bounds) -> Bounds:
    return loosen(bounds.add(a, b), 2)


def mean(x: Bounds, axes: tuple) -> Bounds:
    """A norm's statistic. It is never exact, since the terms may be shifted or scaled first."""
    count = np.prod([x.shape[axis] for axis in axes])
    return loosen(total(replace(x, exact=False), axes).map(lambda it: it / count), 2)


def norm(x: Bounds, power: int, add_up) -> Bounds:
    """The p-norm, whose powers may be rounded to x's own type, and overflow there."""
    powers = (
        approximate(through(lambda it: abs(it) ** power, x, 0)) if power > 1 else bounds.absolute(x)
    )
    return approximate(through(lambda it: it ** (1 / power), loosen(add_up(powers))))


def product(x: Bounds, running) -> Bounds:
    """Of factors taken in any order, if no order overflows or underflows."""
    sizes = np.where(x.low == 0, 1, abs(x.low))
    most, least = running(np.maximum(sizes, 1)), running(np.minimum(sizes, 1))
    safe = (most < bounds.largest(x.dtype) / 2) & (least > bounds.tiny(x.dtype) / unit(x.dtype))
    count = np.log2(running(np.full(x.shape, 2.0))).clip(0, 2000)
    result = Bounds.of(running(x.low), x.dtype)
    result = widen(result, abs(result.low) * np.expm1(2 * count * unit(x.dtype)))
    return loosen(result).freed(~safe | (running(x.known * 1.0) == 0))


@rule("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare GlobalAveragePool GlobalLpPool GlobalMaxPool""")
def reduce(step: Step, x: Bounds, given: Bounds | None = None) -> Bounds:
    axes = tuple(given.low.tolist() if given else step.get("axes", ()))
    if "Global" in step.operator:
        axes = tuple(range(2, len(x.shape)))
    elif not axes and not step.get("noop_with_empty_axes"):
        axes = tuple(range(len(x.shape)))
    keep = bool(step.get("keepdims", 1))

    def add_up(terms: Bounds) -> Bounds:
        return total(terms, axes, keep)

    match step.operator:
        case "ReduceMax" | "ReduceMin" | "GlobalMaxPool":
            return greatest(x, axes, keep, least=step.operator == "ReduceMin")
        case "ReduceSum" | "ReduceL1":
            return stored(step, add_up(x if step.operator == "ReduceSum" else bounds.absolute(x)))
        case "ReduceMean" | "GlobalAveragePool":
            return quotient(step, add_up(x), np.prod([x.shape[axis] for axis in axes]))
        case "ReduceSumSquare":
            return loosen(add_up(times(x, x)), 2)
        case "ReduceL2" | "GlobalLpPool":
            return norm(x, step.get("p", 2), add_up)
        case "ReduceProd":
            return product(x, lambda it: it.prod(axes, keepdims=keep))
        case "ReduceLogSum":
            return logarithm(loosen(add_up(x)))
    result = working(x).map(
        lambda it: np.logaddexp.reduce(it, axes, keepdims=keep, initial=-np.inf)
    )
    terms = x.low.size // max(result.low.size, 1)
    cancelled = abs(greatest(x, axes, keep).high) + 1 + terms / 8
    return approximate(replace(result, dtype=x.dtype), cancelled).freed(
        x.free.any(axes, keepdims=keep)
    )


@rule("CumProd CumSum")
def accumulate(step: Step, x: Bounds, given: Bounds) -> Bounds:
    axis, adding = int(given.low), step.operator == "CumSum"

    def running(values: np.ndarray) -> np.ndarray:
        values = np.moveaxis(values, axis, 0)[:: -1 if step.get("reverse") else 1]
        if step.get("exclusive"):
            values = np.concatenate([np.full_like(values[:1], not adding), values[:-1]])
        results = values.cumsum(0) if adding else values.cumprod(0)
        return np.moveaxis(results[:: -1 if step.get("reverse") else 1], 0, axis)

    return stored(step, bounds.summed(running, x.shape[axis], x)) if adding else product(x, running)


@rule("LogSoftmax Softmax")
def softmax(step: Step, x: Bounds) -> Bounds:
    """A share is least when its own score is lowest and all the others are highest."""
    rows, axis = as_rows(step, x)
    if not rows.low.size:
        return x

    def logarithm_of_share(own: np.ndarray, others: np.ndarray) -> np.ndarray:
        own, others = np.moveaxis(own, axis, 0), np.moveaxis(others, axis, 0)
        nothing, peak = np.full_like(others[:1], -np.inf), others.max(0)
        peak = np.where(np.isfinite(peak), peak, 0)
        before = np.logaddexp.accumulate(np.concatenate([nothing, others[:-1] - peak]))
        after = np.logaddexp.accumulate(np.concatenate([nothing, others[:0:-1] - peak]))[::-1]
        gap = np.where(own == -np.inf, np.inf, np.logaddexp(before, after) - (own - peak))
        return np.moveaxis(-np.logaddexp(0, gap), 0, axis)

    wide = bounds.working_type(x.dtype)
    logs = Bounds(
        logarithm_of_share(rows.low, rows.high), logarithm_of_share(rows.high, rows.low), wide
    )
    # The peak's subtraction errs in proportion to the gap, and the sum to the number of terms.
    logs, slack = loosen(logs, 8), (rows.shape[axis] + 32) * unit(wide)
    logs = Bounds(logs.low - slack, logs.high + slack, x.dtype)
    result = loosen(logs.map(np.exp) if step.operator == "Softmax" else logs, 2)
    peak = rows.map(lambda it: it.max(axis, keepdims=True))
    invalid = np.isnan(peak.low) | (peak.low == np.inf) | (peak.high == -np.inf)
    doubt = (np.isinf(peak.magnitude) & ~invalid) | rows.free.any(axis, keepdims=True)
    result = result.map(lambda it: np.where(invalid, np.nan, it)).freed(doubt)
    return result.map(lambda it: it.reshape(x.shape))


@rule("LpNormalization")
def normalise(step: Step, x: Bounds) -> Bounds:
    length = norm(x, step.get("p", 2), lambda it: total(it, [step.get("axis", -1)]))
    result = loosen(bounds.divide(x, length), 4)
    return result.map(lambda it: np.where(length.high == 0, 0, it))


def moments(x: Bounds, axes: tuple, centred: bool = True) -> tuple[Bounds, Bounds]:
    """The mean, and the variance from the deviations, which does not cancel."""
    centre = mean(x, axes) if centred else Bounds.of(0, x.dtype)
    deviation = loosen(bounds.subtract(x, centre), 1)
    return centre, mean(times(deviation, deviation), axes)


def reciprocal_root(step: Step, variance: Bounds) -> Bounds:
    guarded = plus(variance, Bounds.of(step.get("epsilon", 1e-5), variance.dtype))
    return loosen(through(lambda it: 1 / np.sqrt(it), guarded), 8)


def affine(
    step: Step, x: Bounds, centre: Bounds, factor: Bounds, gain: Bounds, shift: Bounds | None
) -> Bounds:
    """(x - centre) * factor * gain + shift, of which the part without x may be computed first."""
    slack = np.nan_to_num((4 + step.terms) * unit(x.dtype) * centre.magnitude, posinf=0)
    centre = replace(centre, low=centre.low - slack, high=centre.high + slack)
    standard = replace(times(bounds.subtract(x, centre), factor), dtype=step.dtype)
    overflows = np.isfinite(x.magnitude) & np.isinf(standard.magnitude)  # But not with gain first
    scaled = loosen(times(standard, gain), 2).freed(overflows)
    return plus(scaled, step.as_bias(shift)) if shift else scaled


def statistics_type(step: Step, x: Bounds) -> Bounds:
    """These operators have a `stash_type`, by default float32 even for float64."""
    return loosen(replace(x, dtype=FLOAT32))


@rule("LayerNormalization RMSNormalization")
def layer_norm(step: Step, x: Bounds, gain: Bounds, shift: Bounds | None = None) -> list[Bounds]:
    x, rank = statistics_type(step, x), len(x.shape)
    axes = tuple(range(step.get("axis", -1) % rank, rank))
    centre, variance = moments(x, axes, step.operator == "LayerNormalization")
    factor = reciprocal_root(step, variance)
    return [affine(step, x, centre, factor, gain, shift), centre, factor][: len(step.types)]


def per_channel(x: Bounds, *parameters: Bounds) -> list[Bounds]:
    return [it.map(lambda it: it.reshape(-1, *[1] * (len(x.shape) - 2))) for it in parameters]


@rule("GroupNormalization InstanceNormalization")
def group_norm(step: Step, x: Bounds, gain: Bounds, shift: Bounds) -> Bounds:
    groups = step.get("num_groups", x.shape[1])
    x = statistics_type(step, x) if step.operator == "GroupNormalization" else working(x)
    grouped = x.map(lambda it: it.reshape(x.shape[0], groups, -1))
    centre, variance = (
        it.map(lambda it: np.broadcast_to(it, grouped.shape).reshape(x.shape))
        for it in moments(grouped, (2,))
    )
    return affine(step, x, centre, reciprocal_root(step, variance), *per_channel(x, gain, shift))


@rule("BatchNormalization")
def batch_norm(step: Step, x: Bounds, *parameters: Bounds) -> list[Bounds]:
    gain, shift, centre, variance = per_channel(x, *parameters)
    running = []
    if step.get("training_mode"):
        old, momentum = (centre, variance), step.get("momentum", 0.9)
        centre, variance = moments(working(x), (0, *range(2, len(x.shape))))
        for before, now in zip(old, (centre, variance), strict=True):
            parts = (
                times(replace(it, dtype=x.dtype), Bounds.of(weight))
                for it, weight in ((before, momentum), (now, 1 - momentum))
            )
            running.append(loosen(plus(*(loosen(it, 8) for it in parts)), 2).map(np.ravel))
    return [affine(step, x, centre, reciprocal_root(step, variance), gain, shift), *running]


@rule("MeanVarianceNormalization")
def standardise(step: Step, x: Bounds) -> Bounds:
    centre, variance = moments(working(x), tuple(step.get("axes", (0, 2, 3))))
    spread = plus(loosen(through(np.sqrt, variance), 4), Bounds.of(1e-9))
    return stored(step, loosen(bounds.divide(bounds.subtract(working(x), centre), spread), 6))
