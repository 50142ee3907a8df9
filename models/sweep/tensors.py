"""The operators that memory bounds: reductions, norms, pooling, sorting and moving data."""

from math import prod

import numpy as np

from models.sweep.draw import Dice, Draw, Literal, Operand, Peer, Shape, spelt


def _rows(dice: Dice, shortest: int = 2) -> Shape:
    """The middle axis is the one to work along; most often nothing follows it."""
    outer = dice.choice([1, dice.size(2, 1 << 20), dice.size(2, 1 << 20)])
    return outer, dice.size(shortest, 1 << 24), dice.choice([1, 1, dice.size(2, 1 << 16)])


def _along(label: str, shape: Shape, nodes: str, peer: Peer, **literals: Literal) -> Draw:
    inputs = {"x": Operand(shape)}
    return Draw(f"{label} along {spelt(shape)}", nodes, inputs, peer, {}, literals, free=(0, 1))


def _image(dice: Dice, channels: int) -> tuple[Shape, Shape]:
    """Its shape, and the axes that may be symbolic."""
    shape = (dice.size(1, 64), channels, *dice.pixels())
    return shape, (0, *range(2, len(shape)))


def reduction(dice: Dice) -> Draw:
    kind, method = dice.choice([("Mean", "mean"), ("Sum", "sum"), ("Max", "amax")])
    nodes = f"y = Reduce{kind}<keepdims = 0>(x, axes)"
    return _along(kind, _rows(dice), nodes, lambda _, x: getattr(x, method)(1), axes=[1])


def argmax(dice: Dice) -> Draw:
    nodes = "y = ArgMax<axis = 1, keepdims = 0>(x)"
    return _along("ArgMax", _rows(dice), nodes, lambda _, x: x.argmax(1))


def softmax(dice: Dice) -> Draw:
    shape = _rows(dice)
    # The weights of a longer row would be float16 subnormals.
    kind, method = ("Softmax", "softmax") if shape[1] < 4096 else ("LogSoftmax", "log_softmax")
    return _along(kind, shape, f"y = {kind}<axis = 1>(x)", lambda _, x: getattr(x, method)(1))


def cumsum(dice: Dice) -> Draw:
    nodes = "wide = Cast<to = 1>(x) y = CumSum(wide, axis)"
    return _along("CumSum", _rows(dice), nodes, lambda _, x: x.float().cumsum(1), axis=np.array(1))


def top_k(dice: Dice) -> Draw:
    shape = _rows(dice, 8)
    k = dice.size(1, min(shape[1], 2000))
    nodes = "y, places = TopK<axis = 1>(x, k)"
    return _along(f"the top {k}", shape, nodes, lambda _, x: x.topk(k, 1)[0], k=[k])


def layer_norm(dice: Dice) -> Draw:
    rows, width = dice.size(1, 1 << 20), dice.size(16, 1 << 18)
    return Draw(
        spelt((rows, width)),
        "y = LayerNormalization(x, w, b)",
        {"x": Operand((rows, width))},
        lambda torch, x, w, b: torch.layer_norm(x, (width,), w, b),
        {"w": Operand((width,)), "b": Operand((width,))},
        free=(0,),
    )


def group_norm(dice: Dice) -> Draw:
    groups, members = dice.size(1, 256), dice.choice([1, dice.size(2, 64)])
    shape, free = _image(dice, groups * members)
    kind = f"GroupNormalization<num_groups = {groups}>" if members > 1 else "InstanceNormalization"
    draw = Draw(
        f"{spelt(shape)} in {groups} groups",
        f"y = {kind}(x, w, b)",
        {"x": Operand(shape)},
        lambda torch, x, w, b: torch.group_norm(x, groups, w, b),
        {"w": Operand(shape[1:2]), "b": Operand(shape[1:2])},
        free=free,
    )
    return dice.layout(draw)


def pool(dice: Dice) -> Draw:
    shape, free = _image(dice, dice.size(3, 2048))
    rank = len(shape) - 2
    kind, function = dice.choice([("MaxPool", "max_pool"), ("AveragePool", "avg_pool")])
    taps, stride = dice.choice([(2, 2), (3, 2), (3, 1), (5, 1), (7, 7), (13, 1), (shape[2], 1)])
    pad = taps // 2 if stride < taps < shape[2] else 0
    taps = min(taps, shape[2])
    counts = ", count_include_pad = 1" * (kind == "AveragePool")
    outputs = (shape[2] + 2 * pad - taps) // stride + 1
    draw = Draw(
        f"{kind} of {spelt(shape)}, taps {taps}, stride {stride}",
        f"y = {kind}<kernel_shape = {[taps] * rank}, strides = {[stride] * rank},"
        f" pads = {[pad] * 2 * rank}{counts}>(x)",
        {"x": Operand(shape)},
        lambda torch, x: getattr(torch.nn.functional, f"{function}{rank}d")(x, taps, stride, pad),
        operations=16 * prod(shape[:2]) * (outputs * taps) ** rank,  # as slow as that many
        free=free,
    )
    return dice.layout(draw)


def resize(dice: Dice) -> Draw:
    shape, free = _image(dice, dice.size(3, 1024))
    rank, scale = len(shape) - 2, dice.choice([2, 2, 4, 0.5])
    smooth = dice.random() < 0.5
    mode = ["linear", "bilinear", "trilinear"][rank - 1] if smooth else "nearest"
    nearest = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
    attributes = 'mode = "linear"' if smooth else nearest
    draw = Draw(
        f"{mode} of {spelt(shape)} by {scale}",
        f'y = Resize<{attributes}>(x, "", scales)',
        {"x": Operand(shape)},
        lambda torch, x: torch.nn.functional.interpolate(x, scale_factor=scale, mode=mode),
        literals={"scales": np.array([1, 1, *[scale] * rank], np.float32)},
        results=int(prod(shape) * scale**rank),
        free=free,
    )
    return dice.layout(draw)


def transpose(dice: Dice) -> Draw:
    shape = tuple(dice.size(2, 4096) for _ in range(dice.choice([2, 3, 3, 4, 4, 5])))
    order = list(range(len(shape)))
    while order == sorted(order):
        dice.shuffle(order)
    return Draw(
        f"{spelt(shape)} by {order}",
        f"y = Transpose<perm = {order}>(x)",
        {"x": Operand(shape)},
        lambda _, x: x.permute(order).contiguous(),
        free=(0, 1),
    )


def broadcast(dice: Dice) -> Draw:
    shape = tuple(dice.size(2, 4096) for _ in range(dice.choice([2, 3, 4])))
    other = tuple(dice.choice([1, size]) for size in shape)
    return Draw(
        f"{spelt(shape)} times {spelt(other)}",
        "y = Mul(x, z)",
        {"x": Operand(shape), "z": Operand(other)},
        lambda _, x, z: x * z,
    )


def concat(dice: Dice) -> Draw:
    outer, _, inner = _rows(dice)
    shapes = [(outer, dice.size(1, 4096), inner) for _ in range(dice.choice([2, 2, 3, 8]))]
    inputs = {f"x{number}": Operand(shape) for number, shape in enumerate(shapes)}
    return Draw(
        f"{outer} x {[shape[1] for shape in shapes]} x {inner}",
        f"y = Concat<axis = 1>({', '.join(inputs)})",
        inputs,
        lambda torch, *parts: torch.cat(parts, 1),
    )


def gather(dice: Dice) -> Draw:
    shape, count = _rows(dice), dice.size(16, 1 << 22)
    return Draw(
        f"{count} along {spelt(shape)}",
        "y = Gather<axis = 1>(x, i)",
        {"x": Operand(shape), "i": Operand((count,), below=shape[1])},
        lambda _, x, i: x.index_select(1, i),
        results=shape[0] * count * shape[2],
        free=(0, 1),
    )


def scatter(dice: Dice) -> Draw:
    """In float32, since PyTorch would round a float16 sum after every term."""
    places, count = dice.size(16, 1 << 20), dice.size(256, 1 << 22)
    width = dice.choice([1, dice.size(2, 1024)])
    return Draw(
        f"{count} rows of {width} added into {places}",
        'a = Cast<to = 1>(x) b = Cast<to = 1>(u) y = ScatterND<reduction = "add">(a, i, b)',
        {
            "x": Operand((places, width)),
            "i": Operand((count, 1), below=places),
            "u": Operand((count, width)),
        },
        lambda _, x, i, u: x.float().index_add(0, i[:, 0], u.float()),
        free=(0,),
    )


FAMILIES = [
    *[reduction, argmax, softmax, cumsum, top_k, layer_norm, group_norm, pool, resize],
    *[transpose, broadcast, concat, gather, scatter],
]
