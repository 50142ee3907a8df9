"""Reductions, orderings, softmax and norms."""

import numpy as np

from tests.differential.case import FLOAT32, INT32, INT64, is_float
from tests.differential.generate import data
from tests.differential.generate.draft import Draft, Misfit, Value, draws


def summable(g: Draft, operator: str, least: int = 0, empty: bool = True) -> Value:
    """An operand. Integers are small, since a sum that overflows is undefined."""
    x = g.operand(operator, least, empty=empty)
    if is_float(x.dtype) or g.styles != data.EXTREME:
        return x
    return g.tensor(x.dtype, x.shape, data.ORDINARY)


@draws("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
def reduce(g: Draft, operator: str):
    if operator in ("ReduceMax", "ReduceMin"):
        x = g.operand(operator)
    else:
        x = summable(g, operator, empty=operator != "ReduceMean")  # A mean of nothing is undefined
    if "Log" in operator and not is_float(x.dtype):
        raise Misfit("opset 28 withdrew logarithms of integers, which were never defined")
    axes = g.maybe(g.axes(x.rank), g.axes(x.rank)[:1], [x.rank - 1]) if x.rank else None
    return g.node(
        operator, x, axes=axes, keepdims=g.maybe(0, 1), noop_with_empty_axes=g.maybe(0, 0, 1)
    )


@draws("ArgMax ArgMin")
def find(g: Draft, operator: str):
    x = g.operand(operator, 1, empty=False)
    axis, last = g.maybe(g.axis(x.rank), x.rank - 1), g.maybe(0, 1)
    return g.node(operator, x, axis=axis, keepdims=g.maybe(0, 1), select_last_index=last)


@draws("TopK")
def top(g: Draft, operator: str):
    x = g.operand(operator, 1, empty=False)
    axis = g.axis(x.rank)
    k = g.pick([1, x.shape[axis], g.between(1, x.shape[axis])])
    return g.node(operator, x, outputs=2, k=k, K=[k], axis=axis, largest=g.maybe(0, 1))


@draws("NonZero")
def non_zero(g: Draft, operator: str):
    x = g.operand(operator, 1)
    if x.dtype.kind == "O":
        raise Misfit("strings have no zero")
    return g.node(operator, x)


@draws("Unique")
def unique(g: Draft, operator: str):
    shape = g.several(g.between(1, 3), 1, 7)
    sort = g.maybe(0, 1)  # Only ONNX Runtime is right without it, and it has few types
    x = g.tensor(g.pick([FLOAT32, INT64]) if sort == 0 else g.type(operator), shape, data.EXACT)
    axis = g.maybe(g.axis(x.rank)) if x.dtype.kind != "O" else None
    return g.node(operator, x, outputs=g.pick([1, 4]), axis=axis, sorted=sort)


@draws("CumProd CumSum")
def running(g: Draft, operator: str):
    x = summable(g, operator, 1)
    axis = g.ints(g.axis(x.rank), g.pick([INT32, INT64]))
    return g.node(operator, x, axis, exclusive=g.maybe(0, 1), reverse=g.maybe(0, 1))


@draws("Hardmax LogSoftmax LpNormalization Softmax")
def along_axis(g: Draft, operator: str):
    x = g.operand(operator, 1)
    axis = g.axis(x.rank) if x.rank < 2 or g.chance(0.7) else None
    return g.node(operator, x, axis=axis, p=g.maybe(1, 2))


def epsilon(g: Draft) -> float | None:
    return g.maybe(1e-12, 1e-6, 1e-2)


@draws("LayerNormalization RMSNormalization")
def layer_norm(g: Draft, operator: str):
    x = g.operand(operator, 1, empty=False)
    axis = g.pick([-1, g.axis(x.rank)])
    gain, shift = (g.weights(x.dtype, x.shape[axis:]) for _ in range(2))
    outputs = g.pick([1, 1, 3]) if operator == "LayerNormalization" else 1
    return g.node(
        operator, x, gain, B=g.maybe(shift, shift), axis=axis, epsilon=epsilon(g), outputs=outputs
    )


@draws("GroupNormalization InstanceNormalization")
def channel_norm(g: Draft, operator: str):
    x = g.operand(operator, 3, empty=False)
    channels = x.shape[1]
    groups = g.pick([it for it in range(1, channels + 1) if channels % it == 0])
    gain, shift = (g.weights(x.dtype, [channels]) for _ in range(2))
    return g.node(operator, x, gain, shift, num_groups=groups, epsilon=epsilon(g))


@draws("BatchNormalization")
def batch_norm(g: Draft, operator: str, x: Value | None = None):
    x = x or g.operand(operator, 2, empty=False)
    gain, shift, mean = (g.weights(x.dtype, x.shape[1:2]) for _ in range(3))
    variance = g.leaf(g.random.random(x.shape[1]) * g.pick([1, 1, 1e-3, 1e3]), x.dtype, 0.85)
    mode = {"training_mode": 1, "outputs": 3} if g.opset >= 14 and g.chance(0.15) else {}
    return g.node(
        operator, x, gain, shift, mean, variance, epsilon=epsilon(g), momentum=g.maybe(0.7), **mode
    )


@draws("MeanVarianceNormalization")
def standardise(g: Draft, operator: str):
    x = g.operand(operator, 2, 4, empty=False)
    axes = sorted(it % x.rank for it in g.axes(x.rank))
    return g.node(operator, x, axes=g.maybe(axes) if x.rank == 4 else axes)


@draws("LRN")
def local_norm(g: Draft, operator: str):
    size, shape = g.between(1, 5), g.several(4, 1, 7)
    if size % 2 == 0:  # Only the reference takes such a size, and only so is it right
        shape[0] = shape[1]
    x = g.tensor(g.type(operator), shape, data.ORDINARY)
    numbers = {"alpha": g.maybe(0.01), "beta": g.maybe(0.5), "bias": g.maybe(2.0)}
    return g.node(operator, x, size=size, **numbers)


@draws("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(g: Draft, operator: str):
    dtype, shape = g.type(operator), g.several(g.between(2, 4), 2, 6)
    labels = g.random.integers(shape[1], size=[shape[0], *shape[2:]])
    ignored = g.maybe(-100, 1)
    labels.flat[:2] = 0, ignored or 0
    return g.node(
        operator,
        g.tensor(dtype, shape, (data.normal,)),
        g.leaf(labels, g.pick([INT32, INT64])),
        g.maybe(g.leaf(g.random.uniform(0.5, 2, shape[1]).astype(FLOAT32), dtype)),
        outputs=g.between(1, 2) if operator == "SoftmaxCrossEntropyLoss" else 1,
        reduction=g.maybe("none", "sum", "mean"),
        ignore_index=ignored,
    )


@draws("Det")
def determinant(g: Draft, operator: str):
    size = g.between(1, 6)
    noise = g.random.normal(size=(*g.several(g.between(0, 2), 1, 3), size, size)) / 8
    return g.node(
        operator, g.leaf(g.random.permutation(np.eye(size)) + noise, g.type(operator), 0.1)
    )
