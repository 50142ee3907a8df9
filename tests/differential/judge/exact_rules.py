"""Rules for operators that round nothing: they move, choose or compare elements."""

from dataclasses import replace

import numpy as np

from tests.differential.case import BOOL, INT64, is_float, reads_of
from tests.differential.judge import bounds
from tests.differential.judge.bounds import Bounds
from tests.differential.judge.step import Step, Undecided, rule

MOVES = """CenterCropPad Compress Concat DepthToSpace Dropout Expand Flatten Gather GatherElements
    GatherND Identity MaxUnpool Pad Reshape ReverseSequence Slice SpaceToDepth Split Squeeze
    TensorScatter Tile Transpose Trilu Unsqueeze"""


def literally(step: Step, *inputs: Bounds) -> list[Bounds]:
    """What the standard gives for the low end of each input. It holds if they are all known."""
    read = {name: step.values[name] for name in reads_of(step.node)}
    results = step.evaluate({name: it.array() for name, it in read.items()})
    exact = all(it.exact for it in read.values())
    return [Bounds.of(it, dtype, exact) for it, dtype in zip(results, step.types, strict=True)]


@rule("""BitCast ConstantOfShape ConvInteger If Loop MatMulInteger NonMaxSuppression NonZero Range
    RegexFullMatch Scan Scatter ScatterElements ScatterND StringConcat StringSplit Unique""")
def of_known_inputs(step: Step, *inputs: Bounds) -> list[Bounds]:
    if not all(it.known.all() for it in inputs if it):
        raise Undecided(f"{step.operator} of approximate values")
    return literally(step)


def of_integers(step: Step, *inputs: Bounds) -> list[Bounds]:
    """Any operator on integers. One that is in doubt, as after a Floor, frees all the results."""
    doubt = not all(it.known.all() for it in inputs if it)
    if step.operator == "ReduceL2":  # The specification does not say whether its squares wrap round
        doubt |= (inputs[0].low.astype(float) ** 2).sum() > np.iinfo(inputs[0].dtype).max
    if step.operator == "ReduceMean":  # The reference divides in float64
        doubt |= abs(inputs[0].low.astype(float)).sum() >= 2**53
    return [it.freed(doubt) for it in literally(step)]


@rule("EyeLike Shape Size")
def of_shape(step: Step, x: Bounds) -> Bounds:
    return replace(literally(step)[0], exact=True)


@rule(MOVES)
def move(step: Step, *inputs: Bounds) -> list[Bounds]:
    read = {name: step.values[name] for name in reads_of(step.node)}
    lows = highs = step.evaluate({name: it.low for name, it in read.items()})
    if not all(it.known.all() for it in inputs if it):
        highs = step.evaluate({name: it.high for name, it in read.items()})
    exact = all(it.exact for it in read.values())
    return [
        Bounds(Bounds.of(low, dtype).low, Bounds.of(high, dtype).low, dtype, exact)
        for low, high, dtype in zip(lows, highs, step.types, strict=True)
    ]


@rule("Where")
def choose(step: Step, condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    ends = [
        np.where(it, x, y)
        for it in (condition.low, condition.high)
        for x, y in ((a.low, b.low), (a.high, b.high))
    ]
    if condition.known.all():
        return Bounds(ends[0], ends[1], a.dtype, condition.exact and a.exact and b.exact)
    return bounds.hull(ends, a.dtype)


@rule("OneHot")
def one_hot(step: Step, positions: Bounds, depth: Bounds, values: Bounds) -> Bounds:
    """The reference does arithmetic on the values, so it is given 0 and 1."""
    arrays = (positions.low, depth.low, np.array([0, 1]))
    (marks,) = step.evaluate(dict(zip(step.node.input, arrays, strict=True)))
    return values.map(lambda it: it[marks])


def verdict(surely: np.ndarray, possibly: np.ndarray, *operands: Bounds) -> Bounds:
    exact = all(it.exact for it in operands)
    result = Bounds(np.asarray(surely), np.asarray(possibly), BOOL, exact)
    return result.freed(operands[0].free | operands[-1].free)


@rule("Equal Greater GreaterOrEqual Less LessOrEqual")
def compare(step: Step, a: Bounds, b: Bounds) -> Bounds:
    if step.operator == "Equal":
        same = (a.low == b.high) & (a.high == b.low)
        return verdict(same, (a.low <= b.high) & (b.low <= a.high), a, b)
    a, b = (b, a) if "Greater" in step.operator else (a, b)
    less = np.less_equal if "Equal" in step.operator else np.less
    return verdict(less(a.high, b.low), less(a.low, b.high), a, b)


@rule("IsNaN")
def is_nan(step: Step, x: Bounds) -> Bounds:
    return verdict(np.isnan(x.low), np.isnan(x.low), x)


@rule("IsInf")
def is_infinite(step: Step, x: Bounds) -> Bounds:
    down, up = (bool(step.get(f"detect_{it}", 1)) for it in ("negative", "positive"))
    surely = down & (x.high == -np.inf) | up & (x.low == np.inf)
    return verdict(surely, down & (x.low == -np.inf) | up & (x.high == np.inf), x)


ROUNDINGS = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint, "Sign": np.sign}


@rule("Ceil Floor Round Sign")
def staircase(step: Step, x: Bounds) -> Bounds:
    result = x.map(ROUNDINGS[step.operator]).freed(x.free)
    # The standard gives NaN no sign.
    return result.freed(np.isnan(x.low)) if step.operator == "Sign" else result


@rule("Abs")
def magnitude(step: Step, x: Bounds) -> Bounds:
    return bounds.absolute(x)


@rule("Neg")
def negate(step: Step, x: Bounds) -> Bounds:
    return replace(x, low=-x.high, high=-x.low)


def extreme(function: np.ufunc, first: Bounds, *others: Bounds) -> Bounds:
    for it in others:
        result = bounds.corners(function, first, it)
        first = replace(result, exact=first.exact and it.exact)
    return first


@rule("Max Min Relu")
def select(step: Step, *inputs: Bounds) -> Bounds:
    floor = [Bounds.of(0, step.dtype)] if step.operator == "Relu" else []
    return extreme(np.minimum if step.operator == "Min" else np.maximum, *inputs, *floor)


@rule("Clip")
def clip(step: Step, x: Bounds, low: Bounds | None = None, high: Bounds | None = None) -> Bounds:
    if step.opset < 11:
        low, high = (Bounds.of(step.get(it), x.dtype) for it in ("min", "max"))
    result = extreme(np.maximum, x, low) if low else x
    result = extreme(np.minimum, result, high) if high else result
    # A missing limit is the largest finite number by the text, and none in the function body.
    return result.freed(np.isinf(result.magnitude))


def unordered(x: Bounds) -> np.ndarray:
    """Where NaN sorts, and whether a maximum over an axis sees it, the standard leaves open."""
    return x.free | (x.low != x.low)


def greatest(x: Bounds, axes: tuple, keepdims: bool, least: bool = False) -> Bounds:
    reduce, start = (np.min, 1) if least else (np.max, 0)
    initial = bounds.range_of(x.dtype)[start]
    result = x.map(lambda it: reduce(it, axes, keepdims=keepdims, initial=initial))
    return result.freed(unordered(x).any(axes, keepdims=keepdims))


def ranking(x: Bounds, axis: int, count: int, descending: bool, last: bool = False) -> Bounds:
    """The positions of the first `count`. Of equals the earlier comes first, unless `last`."""
    if last:
        flipped = ranking(x.map(lambda it: np.flip(it, axis)), axis, count, descending)
        return replace(
            flipped, low=x.shape[axis] - 1 - flipped.high, high=x.shape[axis] - 1 - flipped.low
        )
    low, high = (np.moveaxis(it, axis, -1) for it in (x.low, x.high))
    if descending:
        low, high = (-high, -low) if is_float(x.dtype) else (~high, ~low)
    order = np.argsort(low, kind="stable")
    low, high = (np.take_along_axis(it, order, -1) for it in (low, high))
    apart = (high[..., :-1] < low[..., 1:]) | ((low == high)[..., :-1] & (low == high)[..., 1:])
    # After a tie, a third that is in doubt might be equal too.
    tied = high[..., count - 1 : count] >= low
    doubt = ~apart[..., :count].all(-1) | (
        tied & (low != high) & (tied.sum(-1, keepdims=True) > count)
    ).any(-1)
    doubt = np.expand_dims(doubt | unordered(x).any(axis), -1)
    ends = (np.where(doubt, it, order[..., :count]) for it in (0, x.shape[axis] - 1))
    return Bounds(*(np.moveaxis(it, -1, axis) for it in ends), INT64, x.exact and not doubt.any())


@rule("ArgMax ArgMin")
def find(step: Step, x: Bounds) -> Bounds:
    axis = step.get("axis", 0)
    places = ranking(x, axis, 1, step.operator == "ArgMax", step.get("select_last_index", 0))
    return places if step.get("keepdims", 1) else places.map(lambda it: it.squeeze(axis))


@rule("TopK")
def top(step: Step, x: Bounds, k: Bounds | None = None) -> list[Bounds]:
    axis, descending = step.get("axis", -1), step.get("largest", 1)
    count = int(k.low[0]) if k else step.get("k")
    places = np.arange(count)
    values = x.map(lambda it: np.sort(it, axis).take(~places if descending else places, axis))
    doubt = np.broadcast_to(unordered(x).any(axis, keepdims=True), values.shape)
    return [values.freed(doubt), ranking(x, axis, count, descending)]


def as_rows(step: Step, x: Bounds) -> tuple[Bounds, int]:
    """The input and axis of a softmax, which before opset 13 took in all the later axes too."""
    if step.opset >= 13:
        return x, step.get("axis", -1)
    axis = step.get("axis", 1) % len(x.shape)
    return x.map(lambda it: it.reshape(*x.shape[:axis], int(np.prod(x.shape[axis:])))), -1


@rule("Hardmax")
def mark(step: Step, x: Bounds) -> Bounds:
    if not x.low.size:
        return x
    rows, axis = as_rows(step, x)
    place, positions = ranking(rows, axis, 1, True), np.indices(rows.shape)[axis]
    marks = Bounds.of(positions == place.low, x.dtype, x.exact).freed(~place.known)
    return marks.map(lambda it: it.reshape(x.shape))
