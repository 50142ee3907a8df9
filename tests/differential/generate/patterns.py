"""What the passes fuse and rewrite, in several spellings and with something amiss."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from tests.differential.case import BOOL, FLOAT32, FLOATS, INT8, INT32, INT64, INTEGERS, UINT8
from tests.differential.generate import data
from tests.differential.generate.draft import OPERATORS, Draft, Value
from tests.differential.generate.quantised import codes, scale, zero_point
from tests.differential.generate.reductions import batch_norm

PATTERNS: list[Callable] = []


def pattern(function: Callable) -> Callable:
    PATTERNS.append(function)
    return function


def number(g: Draft, x: Value, *choices: float) -> Value:
    return g.leaf(g.pick(choices), x.dtype, 0.9)


def lowest(x: Value) -> float:
    return float(ml_dtypes.finfo(x.dtype).min)


def follow(g: Draft, x: Value, operators: str):
    """Any form of one of the operators, applied to x."""
    operator, others = g.pick(operators.split()), g.operands
    g.operands = [x]
    result = OPERATORS[operator](g, operator)
    g.operands = others + [it for it in g.operands if it != x]
    return result


def amiss(g: Draft, x: Value) -> Value:
    """Usually x. At times it gains another reader, or is changed in a way that keeps its shape."""
    if g.chance(0.05):
        follow(g, x, "Neg ReduceMax ReduceSum Transpose Slice")
    if g.chance(0.05):
        return g.node(g.pick(["Neg", "Abs", "Relu", "Identity"]), x)
    if g.chance(0.02):
        return g.node(g.pick(["Add", "Mul"]), x, g.weights(x.dtype, g.narrowed(x.shape)))
    return x


def rescale(g: Draft, x: Value, shape: tuple) -> Value:
    """Scales and shifts, of the kinds that are folded into weights."""
    for _ in range(g.between(0, 3)):
        operator = g.pick(["Add", "Sub", "Mul", "Mul", "Div", "Div"])
        if g.styles == data.EXTREME and g.chance(0.3):
            other = g.tensor(x.dtype, g.pick([(), shape]), constant=1)
        elif operator == "Div":
            other = number(g, x, 2, 3, 7, 41, 49, 255, -10)
        else:
            other = g.weights(x.dtype, g.pick([(), shape]))
        pair = (other, x) if g.chance(0.15) else (x, other)
        x = amiss(g, g.node(operator, *pair))
    return x


def decide(g: Draft, x: Value) -> None:
    """A discontinuous operator, with a threshold that exact data meets."""
    operator = g.pick("Floor Ceil Round Sign Cast Equal Less GreaterOrEqual ArgMax Mod".split())
    if operator in ("Equal", "Less", "GreaterOrEqual"):
        g.node(operator, x, number(g, x, 0, 0, 1, 2, 3))
    elif operator == "Cast":
        g.cast(x, g.pick([BOOL, INT32, INT64]))
    elif operator == "Mod":
        g.node(operator, x, number(g, x, 1, 2, 3), fmod=1)
    else:
        g.node(operator, x, axis=-1)


def conclude(g: Draft, x: Value) -> None:
    if g.chance(0.9 if g.styles == data.EXACT else 0.15):
        decide(g, x)
    elif g.chance(0.5):
        follow(g, x, "Relu Sigmoid Tanh Clip Add Transpose Reshape ReduceMean Softmax Concat Pad")


def rows(g: Draft) -> Value:
    shape = g.pick([(1,), (2,), (5,), (1, 1), (2, 9), (33,), (3, 50)])
    return g.tensor(g.favourite, (*shape, g.pick([2, 3, 8, 17, 32, 64, 96])), constant=0)


def project(g: Draft, x: Value, columns: int | None = None) -> Value:
    w = g.weights(x.dtype, (x.shape[-1], columns or g.pick([1, 5, 16, 40, 64])))
    y = g.node("MatMul", x, w)
    return amiss(g, g.node("Add", y, g.weights(x.dtype, y.shape[-1:])) if g.chance(0.5) else y)


def conv(g: Draft, x: Value, features: int, taps: int, stride: int = 1, groups: int = 1) -> Value:
    w = g.weights(x.dtype, (features, x.shape[1] // groups, taps, taps))
    pads = g.pick([[taps // 2] * 4] * 4 + [g.several(4, 0, taps // 2)])
    bias = g.maybe(g.weights(x.dtype, [features]))
    return amiss(g, g.node("Conv", x, w, bias, pads=pads, strides=[stride] * 2, group=groups))


def picture(g: Draft, channels: int, least: int = 4, most: int = 20) -> Value:
    return g.tensor(
        g.favourite, (g.pick([1, 1, 2]), channels, *g.several(2, least, most)), constant=0
    )


@pattern
def folded_scales(g: Draft) -> None:
    if g.chance(0.6):
        y = project(g, rows(g))
        conclude(g, rescale(g, y, y.shape[-1:]))
    else:
        y = conv(g, picture(g, g.between(1, 9), most=8), g.between(1, 20), g.pick([1, 1, 3]))
        y = batch_norm(g, "BatchNormalization", y) if g.chance(0.3) else y
        conclude(g, rescale(g, y, (y.shape[1], 1, 1)) if isinstance(y, Value) else y[0])


@pattern
def exact_quotients(g: Draft) -> None:
    """Multiples of a divisor, whose reciprocal no float holds."""
    divisor = g.pick([3, 7, 10, 41, 47, 49, 55, 61, 97, 255])
    x = g.leaf(g.random.integers(0, 4, g.several(2, 1, 9)) * divisor, g.favourite, 0)
    if g.chance(0.7):
        x = g.node("MatMul", x, g.constant(g.random.integers(0, 2, (x.shape[1], 5)), x.dtype))
    elif g.chance(0.5):
        x = g.node("ReduceSum", x, axes=[1])
    decide(g, amiss(g, g.node("Div", x, number(g, x, divisor))))


@pattern
def winograd(g: Draft) -> None:
    x = picture(g, g.pick([15, 16, 16, 24, 32]), 6)
    if g.styles != data.EXACT or g.chance(0.5):
        return conclude(g, conv(g, x, g.pick([15, 16, 16, 32, 40]), 3, g.pick([1, 1, 1, 1, 2])))
    mask = np.ones(x.shape)  # As a partial convolution counts the pixels that are there
    mask[..., g.between(0, 3) : g.between(6, 14), g.between(0, 3) : g.between(6, 14)] = 0
    ones = g.constant(np.ones((g.pick([16, 32]), x.shape[1], 3, 3)), x.dtype)
    return decide(g, g.node("Conv", g.leaf(mask, x.dtype, 0), ones, pads=[1] * 4))


@pattern
def stem(g: Draft) -> None:
    taps, stride = g.pick([(7, 2), (3, 2), (5, 2), (4, 4), (3, 1), (5, 3), (8, 8)])
    y = conv(g, picture(g, g.pick([1, 3, 3, 4]), 12, 36), g.pick([16, 32, 64]), taps, stride)
    if g.chance(0.4):
        y = g.node("MaxPool", g.node("Relu", y), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    conclude(g, y)


@pattern
def inverted_residual(g: Draft) -> None:
    x, wide = picture(g, g.pick([8, 16, 20]), most=14), g.pick([16, 32, 40])
    y = g.node("Relu", conv(g, x, wide, 1))
    y = conv(g, y, wide, g.pick([3, 5]), g.between(1, 2), g.pick([wide, wide, wide // 2]))
    if g.chance(0.5):
        gate = g.node("Sigmoid", conv(g, g.node("GlobalAveragePool", y), wide, 1))
        y = g.node("Mul", y, gate)
    if g.chance(0.5):
        y = conv(g, y, x.shape[1], 1)
    conclude(g, g.node("Add", x, y) if x.shape == y.shape else y)


@pattern
def sparse_weights(g: Draft) -> None:
    """Two zeros in every four weights. Only a large product is worth the sparse instruction."""
    count, depth, columns = g.pick([(9, 64, 32), (64, 256, 64), (128, 1536, 128)])
    kept = g.random.random((depth // 4, 4, columns)).argsort(1).reshape(depth, columns) < 2
    kept[-4:, -1] |= g.chance(0.2)
    w = g.constant(data.draw(g.random, FLOAT32, kept.shape, data.ORDINARY) * kept, g.favourite)
    conclude(g, g.node("MatMul", g.tensor(w.dtype, (count, depth), constant=0), w))


def softmax(g: Draft, x: Value) -> Value:
    axis = g.pick([-1] * 9 + [-2])
    if g.chance(0.7):
        return g.node("Softmax", x, axis=axis)
    powers = g.node("Exp", amiss(g, g.node("Sub", x, g.node("ReduceMax", x, axes=[axis]))))
    total = g.node("ReduceSum", powers, axes=[axis])
    if g.chance(0.5):
        return g.node("Div", powers, total)
    return g.node("Mul", powers, g.node("Reciprocal", total))


def masked(g: Draft, scores: Value) -> Value:
    """Padding or causal masks, which at times hide a whole row."""
    *outer, queries, keys = scores.shape
    padding = g.random.random((outer[0], 1, g.pick([1, queries]), keys)) < g.pick([0.3, 0.8])
    visible = g.pick([padding, np.tri(queries, keys, g.pick([0, keys - queries]), bool)])
    hidden = g.pick([-np.inf, lowest(scores), lowest(scores), -1e4])
    if g.chance(0.35):
        return g.node("Where", g.leaf(visible), scores, number(g, scores, hidden))
    if g.chance(0.5) or hidden == -np.inf:
        return g.node("Add", scores, g.leaf(np.where(visible, 0, hidden), scores.dtype))
    absent = g.node("Sub", number(g, scores, 1), g.cast(g.leaf(visible, INT64, 0), scores.dtype))
    return g.node("Add", scores, g.node("Mul", absent, number(g, scores, hidden)))


@pattern
def attention(g: Draft) -> None:
    batch, heads, width = g.between(1, 2), g.between(1, 3), g.pick([4, 8, 16, 20, 32, 64, 260])
    queries = g.pick([1, 1, 3, 16, 37])
    keys = g.pick([queries, queries, 1, 9, 70, 270 if width < 33 else 2])
    if g.chance(0.3):
        x = g.tensor(g.favourite, (batch, queries, 8), constant=0)
        size = heads * width
        if g.chance(0.5):
            parts = [project(g, x, size) for _ in "qkv"]
        else:  # One projection of all three, whose slices at times overlap
            packed, starts = (
                project(g, x, 3 * size),
                [0, g.pick([size] * 4 + [size // 2]), 2 * size],
            )
            parts = [
                g.node("Slice", packed, starts=[it], ends=[it + size], axes=[2]) for it in starts
            ]
        split = (g.node("Reshape", it, shape=[0, 0, heads, -1]) for it in parts)
        q, k, v = (g.node("Transpose", it, perm=[0, 2, 1, 3]) for it in split)
    else:
        q, k, v = (
            g.tensor(g.favourite, (batch, heads, it, width), g.pick([(), (data.normal,)]), 0)
            for it in (queries, keys, keys)
        )
    if g.chance(0.25):
        shape = (batch, heads, g.pick([0, 1, 5, 40]), width)
        k, v = (g.node("Concat", g.tensor(q.dtype, shape), it, axis=2) for it in (k, v))
    if g.chance(0.3):
        q, k = (g.node("Mul", it, number(g, q, 0.35, 0.5, -0.5)) for it in (q, k))
    scores = amiss(g, g.node("MatMul", q, g.node("Transpose", k, perm=[0, 1, 3, 2])))
    if g.chance(0.7):
        scores = g.node(g.pick(["Mul", "Div"]), scores, number(g, q, 0.125, 0.3, 8, -2))
    if g.chance(0.1):
        scores = g.node("Mul", g.node("Tanh", scores), number(g, q, 30))
    shares = amiss(g, softmax(g, masked(g, scores) if g.chance(0.7) else scores))
    if g.chance(0.2):
        shares = g.node("Where", g.node("IsNaN", shares), number(g, q, 0, 0, 0, 1), shares)
    conclude(g, g.node("MatMul", shares, v))


@pattern
def norm(g: Draft) -> None:
    x = rows(g)
    x = g.node("Add", x, project(g, x, x.shape[-1])) if g.chance(0.5) else x
    gain, shift = (g.weights(x.dtype, x.shape[-1:]) for _ in range(2))
    if g.opset >= 17 and g.chance(0.5):
        y = g.node("LayerNormalization", x, gain, shift)
    else:
        axes = g.pick([[-1]] * 5 + [[0]])
        y = amiss(g, g.node("Sub", x, g.node("ReduceMean", x, axes=axes))) if g.chance(0.6) else x
        squares = g.node("Mul", y, y) if g.chance(0.5) else g.node("Pow", y, number(g, y, 2))
        variance = g.node("Add", g.node("ReduceMean", squares, axes=axes), number(g, y, 1e-5, 1e-2))
        y = g.node("Mul", g.node("Div", y, g.node("Sqrt", variance)), gain)
    results = [project(g, amiss(g, y), x.shape[-1]) for _ in range(g.between(0, 3))]
    if len(results) == 2:
        g.node("Mul", g.node("Sigmoid", results[0]), results[1])
    elif results:
        g.node("Add", results[0], y)


def through_bytes(g: Draft, x: Value, around: float) -> Value:
    pair = scale(g, (), FLOAT32, around), zero_point(g, g.pick([UINT8, INT8]))
    return g.node("DequantizeLinear", g.node("QuantizeLinear", x, *pair), *pair)


@pattern
def requantisation(g: Draft) -> None:
    g.favourite = FLOAT32
    convolving = g.chance(0.4)
    x = picture(g, g.pick([3, 8, 16]), most=10) if convolving else rows(g)
    for _ in range(g.between(1, 2)):
        x = through_bytes(g, x, 0.05) if g.chance(0.8) else x
        features, taps, dtype = g.pick([4, 16, 24]), g.pick([1, 3]), g.pick([INT8, INT8, UINT8])
        shape = (features, x.shape[1], taps, taps) if convolving else (x.shape[-1], features)
        each = g.pick([(), (features,)])
        parameters = scale(g, each, FLOAT32, 0.004), zero_point(g, dtype, each)
        axis = 0 if convolving else 1
        w = g.node("DequantizeLinear", codes(g, dtype, shape, 1), *parameters, axis=axis)
        x = g.node("Conv" if convolving else "MatMul", x, w, pads=[taps // 2] * 4)
        x = rescale(g, x, (features, 1, 1) if convolving else (features,))
        x = g.node("Relu", x) if g.chance(0.4) else x
    if g.chance(0.4):
        absent = g.node("Sub", number(g, x, 1), g.leaf(g.random.random(x.shape) < 0.7, FLOAT32, 0))
        x = g.node("Add", x, g.node("Mul", absent, number(g, x, lowest(x), -1e4)))
    g.node("QuantizeLinear", x, scale(g, around=0.1), zero_point(g, g.pick([UINT8, INT8])))


@pattern
def quantised_block(g: Draft) -> None:
    """Convolutions with groups, and the poolings, gates and shortcuts between them."""
    g.favourite, g.opset = FLOAT32, max(g.opset, 19)
    float8 = np.dtype(ml_dtypes.float8_e4m3fn)
    is_float8 = g.chance(0.3)

    def rounded(x: Value) -> Value:
        if not is_float8:
            return through_bytes(g, x, 0.05)
        pair = scale(g, (), FLOAT32, 0.05), zero_point(g, float8)
        return g.node("DequantizeLinear", g.node("QuantizeLinear", x, *pair), *pair)

    channels = g.pick([16, 24, 32, 48])
    first = x = rounded(picture(g, channels, most=7))
    if g.chance(0.4):
        x = rounded(g.node("Mul", x, g.leaf(g.random.random((*x.shape[:2], 1, 1)), FLOAT32, 0)))
    for _ in range(g.between(1, 2)):
        groups, taps = g.pick([1, 1, 2, 8, channels]), g.pick([1, 1, 3])
        dtype, each = float8 if is_float8 else g.pick([INT8, INT8, UINT8]), (channels,)
        weights = codes(g, dtype, (channels, channels // groups, taps, taps), 1)
        parameters = (
            scale(g, each, FLOAT32, 0.1 if is_float8 else 0.002),
            zero_point(g, dtype, each),
        )
        w = g.node("DequantizeLinear", weights, *parameters, axis=0)
        x = rounded(g.node("Conv", x, w, group=groups, pads=[taps // 2] * 4))
    x = g.node("Add", x, first) if g.chance(0.5) else x
    if g.chance(0.5):
        g.node(g.pick(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 3], pads=[1] * 4)


@pattern
def packed_weights(g: Draft) -> None:
    g.opset = max(g.opset, 21)
    x, block = rows(g), g.pick([16, 32])
    dtype = np.dtype(g.pick([ml_dtypes.int4, ml_dtypes.uint4, INT8]))
    shape = (x.shape[-1], g.pick([8, 17, 64]))
    blocks = (-(-shape[0] // block), shape[1])
    parameters = scale(g, blocks, x.dtype, 0.05), g.maybe(zero_point(g, dtype, blocks))
    w = g.node("DequantizeLinear", codes(g, dtype, shape, 1), *parameters, axis=0, block_size=block)
    conclude(g, g.node("MatMul", x, w))


@pattern
def shared_rounding(g: Draft) -> None:
    """A rounded value meets a statistic of itself, which cancels only if both saw one rounding."""
    x = rows(g)
    m = g.node(g.pick(["Mul", "Mul", "Div"]), x, number(g, x, 1.3, 0.7, 1e3, 1e6, 1e10))
    if g.chance(0.3):
        m = g.node("Add", m, g.weights(x.dtype, x.shape[-1:]))
    form = g.between(0, 4)
    if form == 0:
        g.node(g.pick(["Softmax", "LogSoftmax"]), m)
    elif form == 1:
        g.node("Sqrt", g.node("Sub", m, g.node("ReduceMin", m, axes=[-1])))
    elif form == 2:
        g.node("Equal", m, g.node("ReduceMax", m, axes=[-1]))
    elif form == 3:
        g.node("Sub", m, g.node(g.pick(["Floor", "Round"]), m))
    else:
        best, _ = g.node("TopK", m, K=[1], outputs=2)
        g.node("Softmax", g.node("Where", g.node("Less", m, best), number(g, x, -np.inf), m))


@pattern
def guarded(g: Draft) -> None:
    """A tiny constant keeps a zero from a logarithm or a division."""
    x = g.node(g.pick(["Relu", "Abs"]), g.tensor(g.favourite, g.shape(2), data.EXACT, 0))
    limits = ml_dtypes.finfo(x.dtype)
    tiny = number(g, x, *(float(limits.smallest_normal) * it for it in (0.01, 0.85, 1, 4)))
    safe = g.node(g.pick(["Add", "Max"]), x, tiny)
    operator = g.pick(["Log", "Sqrt", "Div"])
    g.node(operator, *[x] * (operator == "Div"), safe)


@pattern
def roll(g: Draft) -> None:
    x = project(g, rows(g)) if g.chance(0.5) else g.operand("Concat", 1, 4, empty=False)
    axis = g.axis(x.rank)
    cut, size = g.between(0, x.shape[axis]), x.shape[axis]
    ranges = [(cut, size - g.chance(0.15)), (int(g.chance(0.15)), cut + g.chance(0.15))]
    parts = [g.node("Slice", x, starts=[low], ends=[high], axes=[axis]) for low, high in ranges]
    follow(g, g.node("Concat", *parts, axis=axis), "Identity Transpose Reshape Pad")


@pattern
def padded_rows(g: Draft) -> None:
    """Padding by whole halves and quarters of a vector, whose loads are then partly masked."""
    x = g.tensor(g.pick(FLOATS + INTEGERS), (g.between(1, 4), g.pick([2, 4, 8, 16])), constant=0)
    before, after = (g.pick([0, 1, x.shape[1] // 2, x.shape[1], 3 * x.shape[1]]) for _ in range(2))
    g.node("Pad", x, pads=[g.between(0, 1), before, g.between(0, 1), after])
