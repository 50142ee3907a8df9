"""The operators that multiply: convolutions, GEMMs, attention and recurrent layers."""

from math import prod
from types import ModuleType
from typing import TYPE_CHECKING, Any

from models.sweep.draw import Dice, Draw, Operand, spelt, weights

if TYPE_CHECKING:
    from torch import Tensor


def _convolution(dice: Dice, channels: int, features: int, groups: int, taps: int) -> Draw:
    batch, pixels = dice.size(1, 64), dice.pixels()
    rank = len(pixels)
    stride = dice.choice([1, 1, 1, 2])
    dilation = dice.choice([1, 1, 1, 2, 6]) if stride == 1 and 1 < taps < 8 else 1
    pad = taps // 2 * dilation
    summed = channels // groups * taps**rank
    results = batch * features * prod((side - 1) // stride + 1 for side in pixels)
    draw = Draw(
        f"{spelt((batch, channels, *pixels))} to {features}, groups {groups}, taps {taps},"
        f" stride {stride}, dilation {dilation}",
        f"y = Conv<group = {groups}, strides = {[stride] * rank}, dilations = {[dilation] * rank},"
        f" pads = {[pad] * 2 * rank}>(x, w, b)",
        {"x": Operand((batch, channels, *pixels))},
        lambda torch, x, w, b: getattr(torch, f"conv{rank}d")(
            x, w, b, stride, pad, dilation, groups
        ),
        {
            "w": weights(features, channels // groups, *[taps] * rank, summed=summed),
            "b": Operand((features,)),
        },
        operations=2 * results * summed,
        results=results,
        free=(0, *range(2, 2 + rank)),
    )
    return dice.layout(draw)


def conv(dice: Dice) -> Draw:
    taps = dice.choice([1, 3, 3, 3, 5, 7])
    return _convolution(dice, dice.size(3, 2048), dice.size(1, 1024), 1, taps)


def depthwise(dice: Dice) -> Draw:
    channels, taps = dice.size(16, 1536), dice.choice([3, 3, 5, 7, 9, 15, 31])
    return _convolution(dice, channels, channels * dice.choice([1, 1, 1, 2]), channels, taps)


def grouped(dice: Dice) -> Draw:
    groups, width = dice.size(2, 64), dice.size(2, 64)
    return _convolution(dice, groups * width, groups * width, groups, dice.choice([1, 3, 3]))


def transposed_conv(dice: Dice) -> Draw:
    batch, pixels = dice.size(1, 32), dice.pixels()
    channels, features, rank = dice.size(16, 1024), dice.size(3, 512), len(pixels)
    taps, stride, pad = dice.choice([(2, 2, 0), (4, 2, 1), (3, 2, 1), (16, 8, 4)][: 5 - rank])
    shape = (batch, channels, *pixels)
    draw = Draw(
        f"{spelt(shape)} to {features}, taps {taps}, stride {stride}",
        f"y = ConvTranspose<strides = {[stride] * rank}, pads = {[pad] * 2 * rank}>(x, w)",
        {"x": Operand(shape)},
        lambda torch, x, w: getattr(torch, f"conv_transpose{rank}d")(x, w, None, stride, pad),
        {"w": weights(channels, features, *[taps] * rank, summed=channels)},
        operations=2 * prod(shape) * features * taps**rank,
        results=batch * features * prod(pixels) * stride**rank,
        free=(0, *range(2, 2 + rank)),
    )
    return dice.layout(draw)


def linear(dice: Dice) -> Draw:
    m, n, k = dice.size(1, 65536), dice.size(1, 65536), dice.size(16, 32768)
    return Draw(
        f"M {m}, N {n}, K {k}",
        "y = Gemm<transB = 1>(x, w, b)",
        {"x": Operand((m, k))},
        lambda torch, x, w, b: torch.nn.functional.linear(x, w, b),
        {"w": weights(n, k, summed=k), "b": Operand((n,))},
        operations=2 * m * n * k,
        results=m * n,
        free=(0,),
    )


def matmul(dice: Dice) -> Draw:
    batch = dice.choice([1, dice.size(2, 200_000)])
    m, n, k = dice.size(1, 4096), dice.size(1, 4096), dice.size(3, 1 << 20)
    transposed = dice.random() < 0.5
    return Draw(
        f"{batch} of M {m}, N {n}, K {k}{', right transposed' * transposed}",
        f"r = Transpose<perm = {[0, 2, 1] if transposed else [0, 1, 2]}>(z) y = MatMul(x, r)",
        {
            "x": Operand((batch, m, k)),
            "z": weights(batch, *((n, k) if transposed else (k, n)), summed=k),
        },
        lambda torch, x, z: x @ (z.mT if transposed else z),
        operations=2 * batch * m * n * k,
        results=batch * m * n,
        free=(1,),
    )


def attention(dice: Dice) -> Draw:
    batch, kv_heads, keys = dice.size(1, 64), dice.size(1, 16), dice.size(49, 16384)
    heads = kv_heads * dice.choice([1, 1, 1, 4])
    size = dice.choice([32, 40, 64, 64, 72, 80, 128, 128, 160, 256, 512])
    queries = dice.choice([keys, keys, dice.size(1, 4096)])
    causal = queries == keys and dice.random() < 0.5
    stored = Operand((batch, kv_heads, keys, size))
    return Draw(
        f"{batch} x {heads} heads of {size} over {kv_heads}, {queries} queries, {keys} keys"
        + ", causal" * causal,
        f"y = Attention<is_causal = {int(causal)}>(q, k, v)",
        {"q": Operand((batch, heads, queries, size)), "k": stored, "v": stored},
        lambda torch, q, k, v: torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=heads > kv_heads
        ),
        operations=4 * batch * heads * queries * keys * size,
    )


def recurrent(dice: Dice) -> Draw:
    kind, gates = dice.choice([("LSTM", [0, 2, 3, 1]), ("GRU", [1, 0, 2])])  # PyTorch's, in ONNX's
    steps, batch = dice.size(16, 1000), dice.size(1, 128)
    width, units, ways = dice.size(32, 1024), dice.size(32, 1024), dice.choice([1, 2])
    rows = len(gates) * units
    layers: dict[Any, Any] = {}

    def peer(torch: ModuleType, x: "Tensor", w: "Tensor", r: "Tensor") -> "Tensor":
        if x.dtype not in layers:
            layer = getattr(torch.nn, kind)(width, units, bias=False, bidirectional=ways == 2).to(x)
            ours = [matrix[way] for way in range(ways) for matrix in (w, r)]
            for theirs, matrix in zip(layer.parameters(), ours, strict=True):
                theirs.copy_(matrix.unflatten(0, (-1, units))[gates].flatten(0, 1))
            layers[x.dtype] = layer
        return layers[x.dtype](x)[0].unflatten(2, (ways, units)).transpose(1, 2)

    direction = "bidirectional" if ways == 2 else "forward"
    reset = ", linear_before_reset = 1" * (kind == "GRU")
    return Draw(
        f"{direction} {kind} of {units}, {steps} steps of {batch}x{width}",
        f'y = {kind}<hidden_size = {units}, direction = "{direction}"{reset}>(x, w, r)',
        {"x": Operand((steps, batch, width))},
        peer,
        {
            "w": weights(ways, rows, width, summed=width),
            "r": weights(ways, rows, units, summed=4 * units),
        },
        operations=2 * steps * batch * ways * rows * (width + units),
        results=steps * batch * ways * rows,
        free=(0, 1),
    )


FAMILIES = [conv, conv, depthwise, grouped, transposed_conv, linear, matmul, attention, recurrent]
