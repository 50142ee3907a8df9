"""Operators that move elements, or make them from shapes."""

from math import prod

import numpy as np
from onnx import numpy_helper

from tests.differential.case import BOOL, FLOAT32, INT64, STORED, STRING, code_of, is_float
from tests.differential.generate import data
from tests.differential.generate.draft import Draft, Misfit, Value, draws


def resized(shape: tuple, axis: int, size: int) -> tuple:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def indices(g: Draft, operator: str, positions: np.ndarray, size) -> Value:
    """The positions, of which some count from the end."""
    if g.opset >= 11:
        positions = positions - size * (g.random.random(positions.shape) < 0.3)
    return g.leaf(positions, g.pick(g.types(operator, 1)))


@draws("Transpose")
def transpose(g: Draft, operator: str):
    x = g.operand(operator, 1)
    return g.node(operator, x, perm=g.maybe(*[g.random.permutation(x.rank).tolist()] * 3))


@draws("Reshape")
def reshape(g: Draft, operator: str):
    x = g.operand(operator)
    if 0 in x.shape:
        if g.opset < 14:
            return g.node(operator, x, shape=[0] * x.rank)
        return g.node(operator, x, shape=g.random.permutation([0, 3, 1]), allowzero=1)
    sizes, left = [], prod(x.shape)
    for _ in range(g.between(0, 3)):
        sizes.append(g.pick([it for it in range(1, min(left, 70) + 1) if left % it == 0]))
        left //= sizes[-1]
    sizes.insert(g.between(0, len(sizes)), g.pick([left, -1]))
    if x.rank and sizes[0] == x.shape[0] and g.chance(0.5):
        sizes[0] = 0
    return g.node(operator, x, shape=sizes)


@draws("Flatten")
def flatten(g: Draft, operator: str):
    x = g.operand(operator, 1)
    return g.node(operator, x, axis=g.maybe(g.axis(x.rank), x.rank))


@draws("Squeeze")
def squeeze(g: Draft, operator: str):
    x = g.operand(operator, 1)
    if 1 not in x.shape:
        x = unsqueeze(g, "Unsqueeze")
    units = [g.spell(axis, x.rank) for axis, size in enumerate(x.shape) if size == 1]
    return g.node(operator, x, axes=g.maybe(units, units[-1:]))


@draws("Unsqueeze")
def unsqueeze(g: Draft, operator: str):
    x, count = g.operand(operator, 0, 4), g.between(1, 2)
    return g.node(operator, x, axes=g.axes(x.rank + count, count)[:count])


@draws("Expand")
def expand(g: Draft, operator: str):
    x = g.operand(operator, 0, 4)
    sizes = [g.size() if it == 1 else g.pick([1, it]) for it in (1, *x.shape)]
    return g.node(operator, x, shape=sizes[g.between(0, x.rank) :])


@draws("Tile")
def tile(g: Draft, operator: str):
    x = g.operand(operator, 1, 4)
    return g.node(operator, x, repeats=g.several(x.rank, int(g.chance(0.9)), 3))


@draws("Concat")
def concat(g: Draft, operator: str):
    x = g.operand(operator, 1)
    axis = g.axis(x.rank)

    def fits(it: Value) -> bool:
        alike = it.dtype == x.dtype and it.rank == x.rank
        return alike and resized(it.shape, axis, 0) == resized(x.shape, axis, 0)

    parts = [x]
    for _ in range(g.pick([0, 1, 1, 1, 2, 3, 17, 34]) if prod(x.shape) < 200 else 1):
        found = g.existing(fits) if g.chance(0.5) else None
        part = found or g.tensor(x.dtype, resized(x.shape, axis, g.between(0, 9)), constant=0.3)
        parts.insert(g.between(0, len(parts)), part)
    return g.node(operator, *parts, axis=axis)


@draws("Split")
def split(g: Draft, operator: str):
    x = g.operand(operator, 1)
    axis, count = g.axis(x.rank), g.between(1, 4)
    size = x.shape[axis]
    uneven = g.opset >= 18 and -(-size // count) * (count - 1) < size
    if size and (uneven or size % count == 0) and g.chance(0.5):
        return g.node(operator, x, outputs=count, axis=axis, num_outputs=count)
    sizes = np.diff([0, *sorted(g.several(count - 1, 0, size)), size]).tolist()
    return g.node(operator, x, outputs=count, axis=axis, split=sizes)


@draws("Slice")
def slice_(g: Draft, operator: str):
    x = g.operand(operator, 1)
    axes = g.axes(x.rank)
    dtype = g.pick(g.types(operator, 1)) if g.opset >= 10 else INT64
    limits = np.iinfo(dtype)
    starts, ends, steps = [], [], []
    for size in (x.shape[axis] for axis in axes):
        low, high = sorted(g.several(2, 0, size))
        low = g.pick([low, low, low - size - 1, 0, limits.min])
        high = g.pick([high, high + 1, high - size - 1, size + 3, limits.max])
        steps.append(g.pick([1, 1, 1, 2, 3, 40, -1, -2]) if g.opset >= 10 else 1)
        # A backward slice from before the axis has one element by the text, and none in NumPy.
        starts.append(low if steps[-1] > 0 else max(high, -size))
        ends.append(high if steps[-1] > 0 else low)
    if g.opset < 10:
        return g.node(operator, x, starts=starts, ends=ends, axes=axes)
    return g.node(operator, x, *(g.ints(it, dtype) for it in (starts, ends, axes, steps)))


@draws("Pad")
def pad(g: Draft, operator: str):
    x = g.operand(operator, 1, 4)
    mode = g.maybe("constant", "constant", "edge", "reflect", "wrap" if g.opset >= 19 else "edge")
    axes = g.maybe(g.axes(x.rank)) if g.opset >= 18 else None
    sizes = [x.shape[axis] for axis in axes or range(x.rank)] * 2
    if mode in (None, "constant"):
        pads = [g.pick([0, 0, 1, 2, 3, 4, 5, 8, 12, 16, -(it // 3)]) for it in sizes]
    elif 0 in x.shape:
        raise Misfit("nothing to repeat")
    else:
        pads = [g.between(0, min(it - 1, 9) if mode == "reflect" else 9) for it in sizes]
    filler = g.maybe(g.tensor(x.dtype, (), constant=0.7))
    if x.dtype == STRING:  # The reference would pad with the number 0
        filler = g.tensor(STRING, ())
    return g.node(
        operator, x, pads=pads, mode=mode, axes=axes, constant_value=filler, value=g.maybe(1.5)
    )


@draws("CenterCropPad")
def centre(g: Draft, operator: str):
    x = g.operand(operator, 1, 4, empty=False)
    if x.dtype == STRING:
        raise Misfit("strings have no zero")
    axes = g.maybe(g.axes(x.rank))
    return g.node(operator, x, shape=g.several(len(axes or x.shape), 1, 12), axes=axes)


@draws("Gather")
def gather(g: Draft, operator: str):
    x = g.operand(operator, 1, 4, empty=False)
    axis = g.axis(x.rank)
    positions = g.random.integers(x.shape[axis], size=g.shape(g.between(0, 2)))
    return g.node(operator, x, indices(g, operator, positions, x.shape[axis]), axis=axis)


@draws("GatherElements")
def gather_elements(g: Draft, operator: str):
    x = g.operand(operator, 1, 4, empty=False)
    axis = g.axis(x.rank)
    positions = g.random.integers(x.shape[axis], size=resized(x.shape, axis, g.size()))
    return g.node(operator, x, indices(g, operator, positions, x.shape[axis]), axis=axis)


@draws("GatherND")
def gather_slices(g: Draft, operator: str):
    x = g.operand(operator, 1, 4, empty=False)
    batch = g.between(0, x.rank - 1) if g.opset >= 12 else 0
    sizes = np.array(x.shape[batch : g.between(batch + 1, x.rank)])
    shape = (*x.shape[:batch], *g.shape(g.between(0, 2), empty=False), sizes.size)
    positions = indices(g, operator, g.random.integers(sizes, size=shape), sizes)
    return g.node(operator, x, positions, batch_dims=batch)


def reduction(g: Draft, operator: str, x: Value) -> tuple[str | None, Value]:
    """How a scatter combines, and data on which the order of that makes no difference."""
    choices = ["add", "mul"] * (g.opset >= 16) + ["max", "min"] * (g.opset >= 18)
    how = g.maybe(*choices) if x.dtype not in (STRING, BOOL) and operator != "Scatter" else None
    return how, g.tensor(x.dtype, x.shape, (bits,)) if how else x


def bits(random: np.random.Generator, dtype: np.dtype, size: int) -> np.ndarray:
    return random.choice([-1.0, 0, 1, 1, 2], size)


@draws("Scatter ScatterElements")
def scatter_elements(g: Draft, operator: str):
    how, x = reduction(g, operator, g.operand(operator, 1, 4, empty=False))
    axis = g.axis(x.rank)
    size = x.shape[axis]
    positions = g.random.random(x.shape).argsort(axis).take(range(g.between(1, min(size, 9))), axis)
    positions = positions // 2 if how else positions  # Only a reduction may meet a place twice
    updates = g.tensor(x.dtype, positions.shape, (bits,) if how else ())
    positions = indices(g, operator, positions, size)
    return g.node(operator, x, positions, updates, axis=axis, reduction=how)


@draws("ScatterND")
def scatter_slices(g: Draft, operator: str):
    how, x = reduction(g, operator, g.operand(operator, 1, 4, empty=False))
    sizes = x.shape[: g.between(1, x.rank)]
    places = g.random.permutation(prod(sizes))[: g.between(0, 20)]
    positions = np.stack(np.unravel_index(places // 2 if how else places, sizes), -1)
    updates = g.tensor(x.dtype, (places.size, *x.shape[len(sizes) :]), (bits,) if how else ())
    return g.node(operator, x, indices(g, operator, positions, sizes), updates, reduction=how)


@draws("TensorScatter")
def write_cache(g: Draft, operator: str):
    x = g.operand(operator, 2, 4, empty=False)
    axis, mode = g.between(1, x.rank - 1), g.maybe("linear", "circular")
    count = g.between(1, x.shape[axis])
    last = x.shape[axis] - (1 if mode == "circular" else count)
    starts = g.maybe(g.leaf(g.several(x.shape[0], 0, last)))
    update = g.tensor(x.dtype, resized(x.shape, axis, count))
    return g.node(operator, x, update, starts, axis=g.spell(axis, x.rank), mode=mode)


@draws("DepthToSpace SpaceToDepth")
def shuffle(g: Draft, operator: str):
    block, (n, c, h, w) = g.between(1, 3), g.shape(4, empty=False)
    shape = (n, c * block**2, h, w) if operator == "DepthToSpace" else (n, c, h * block, w * block)
    x = g.tensor(g.type(operator), shape)
    return g.node(operator, x, blocksize=block, mode=g.maybe("DCR", "CRD"))


@draws("Trilu")
def triangle(g: Draft, operator: str):
    x = g.operand(operator, 2)
    if x.dtype == STRING:
        raise Misfit("strings have no zero")
    return g.node(operator, x, k=g.maybe(g.between(-7, 7)), upper=g.maybe(0, 1))


@draws("ReverseSequence")
def reverse(g: Draft, operator: str):
    x, time = g.operand(operator, 2, 4, empty=False), g.between(0, 1)
    lengths = g.leaf(g.several(x.shape[1 - time], 1, x.shape[time]))
    return g.node(operator, x, lengths, time_axis=time, batch_axis=1 - time)


@draws("Compress")
def compress(g: Draft, operator: str):
    x = g.operand(operator, 1, 4)
    axis = g.maybe(g.axis(x.rank))
    size = prod(x.shape) if axis is None else x.shape[axis]
    return g.node(operator, x, g.tensor(BOOL, [g.pick([size, size // 2])]), axis=axis)


@draws("OneHot")
def one_hot(g: Draft, operator: str):
    depth, shape = g.between(1, 17), g.shape(g.between(1, 2))
    dtype = g.pick([INT64, g.type(operator)])
    least = -depth - 1 if g.opset >= 11 and dtype.kind != "u" else 0
    positions = g.leaf(g.random.integers(least, depth + 2, shape), dtype, 0.1)
    values = g.tensor(g.type(operator, 2), [2], data.ORDINARY, 0.7)
    return g.node(operator, positions, g.ints(depth), values, axis=g.maybe(g.axis(len(shape) + 1)))


@draws("Shape Size")
def measure(g: Draft, operator: str):
    x = g.operand(operator)
    return g.node(operator, x, start=g.maybe(g.between(-6, 6)), end=g.maybe(g.between(-6, 6)))


@draws("ConstantOfShape")
def fill(g: Draft, operator: str):
    sizes = g.node("Shape", g.operand("Shape")) if g.chance(0.5) else g.ints(g.shape(2))
    value = data.draw(g.random, g.pick(STORED[:-1]), (1,), g.styles)
    return g.node(operator, sizes, value=g.maybe(numpy_helper.from_array(value)))


@draws("EyeLike")
def eye(g: Draft, operator: str):
    dtype = g.maybe(code_of(g.pick(g.types(operator))))
    return g.node(operator, g.operand(operator, 2, 2), k=g.maybe(g.between(-4, 4)), dtype=dtype)


@draws("Range")
def count(g: Draft, operator: str):
    dtype = g.type(operator)
    unit = 0.25 if is_float(dtype) else 1
    numbers = (g.between(-20, 20), g.between(-40, 40), g.pick([-7, -2, -1, 1, 1, 2, 3]))
    return g.node(operator, *(g.leaf(it * unit, dtype) for it in numbers))


@draws("NonMaxSuppression")
def suppress(g: Draft, operator: str):
    batch, classes, boxes = g.between(1, 2), g.between(1, 3), g.between(1, 40)
    corners = g.random.integers(0, 8, (batch, boxes, 2))
    centred = g.between(0, 1)
    others = g.random.integers(1, 8, corners.shape) + corners * (1 - centred)
    scores = g.random.permutation(batch * classes * boxes).reshape(batch, classes, boxes) / 16
    return g.node(
        operator,
        g.leaf(np.concatenate([corners, others], -1), FLOAT32, 0.1),
        g.leaf(scores, FLOAT32, 0.1),
        g.ints([g.pick([0, 1, 5, 100])]),
        g.maybe(g.leaf([g.pick([0.1013, 0.4987])], FLOAT32)),  # No overlap is just this
        g.maybe(g.leaf([0.53], FLOAT32)),
        center_point_box=centred,
    )
