"""Rules for products, convolutions, pooling and quantisation."""

from dataclasses import replace
from math import prod

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.differential.case import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    attributes_of,
    is_float,
)
from tests.differential.judge import bounds
from tests.differential.judge.bounds import Bounds, loosen, summed
from tests.differential.judge.exact_rules import greatest, ranking
from tests.differential.judge.step import Step, rule
from tests.differential.judge.sum_rules import norm, per_channel, quotient, stored


def biased(step: Step, sums: Bounds, bias: Bounds | None) -> Bounds:
    """The bias is one more term, which may come first."""
    if not bias:
        return stored(step, sums)
    result = bounds.add(sums, bias)
    fits = np.array_equal(bounds.rounded(result.low, step.dtype), result.low, equal_nan=True)
    fits = fits and np.array_equal(bounds.rounded(sums.low, step.dtype), sums.low, equal_nan=True)
    if sums.exact and bias.exact and fits and step.as_written:
        return replace(result, exact=True)
    return loosen(bounds.add(loosen(sums, 2), step.as_bias(bias)), 2)


def is_learned(weights: np.ndarray) -> bool:
    """Sums over such weights never count as exact, by docs/reference/numerics.md."""
    return bounds.quantum(weights) < 2**-12 and np.unique(abs(weights)).size > 16


def multiplies_float8(step: Step) -> bool:
    makers = [step.makers.get(name) for name in step.node.input[:2]]
    return all(
        maker
        and maker.op_type == "DequantizeLinear"
        and step.values[maker.input[0]].dtype == ml_dtypes.float8_e4m3fn
        for maker in makers
    )


def products(
    step: Step,
    function,
    terms: int,
    *operands: Bounds,
    bias: Bounds | None = None,
    spill: bool = False,
) -> Bounds:
    """A product need be exact only where that matters, since scales are folded into its weights."""
    step.terms = terms
    exact = step.as_written and not any(is_learned(it.low) for it in operands)
    exact = exact and (not bias or bias.exact)
    operands = [replace(it, exact=it.exact and exact) for it in operands]
    sums = summed(function, terms, *operands, start=bias.low if bias else 0.0, spill=spill)
    if not multiplies_float8(step):
        return sums
    # The tensor cores keep 14 bits of a running sum, by docs/reference/numerics.md.
    slack = 2**-13 * np.nan_to_num(function(*(it.magnitude for it in operands)), posinf=0)
    return replace(sums, low=sums.low - slack, high=sums.high + slack, exact=False)


def zero_point_error(step: Step, x: Bounds):
    """A product by quantised blocks may multiply the codes, and take the zero point off the sum.
    That cancels, so it is not done for a row in which a few inputs dwarf the rest."""
    maker = step.makers.get(step.node.input[1])
    if not maker or not attributes_of(maker).get("block_size"):
        return 0
    codes, scales = (step.values[it] for it in maker.input[:2])
    sizes = np.nan_to_num(x.magnitude, posinf=0)
    dwarfed = (sizes > 0) & (sizes < 2**-14 * sizes.max(-1, keepdims=True))
    direct = 2 * dwarfed.sum(-1, keepdims=True) >= (sizes > 0).sum(-1, keepdims=True)
    weight = 2 ** ml_dtypes.iinfo(codes.dtype).bits * scales.low.max(0)
    return np.where(direct, 0, 4 * bounds.unit(FLOAT32) * sizes.sum(-1, keepdims=True) * weight)


@rule("MatMul")
def multiply(step: Step, a: Bounds, b: Bounds) -> Bounds:
    sums = products(step, np.matmul, a.shape[-1], a, b)
    if not sums.exact:
        slack = zero_point_error(step, a)
        sums = replace(sums, low=sums.low - slack, high=sums.high + slack)
    return stored(step, sums)


@rule("Einsum")
def einsum(step: Step, *inputs: Bounds) -> Bounds:
    def function(*arrays: np.ndarray) -> np.ndarray:
        return np.einsum(step.get("equation"), *arrays)

    terms = np.max(function(*(np.ones(it.shape) for it in inputs)), initial=0)
    return stored(step, products(step, function, int(terms), *inputs))


@rule("Gemm")
def gemm(step: Step, a: Bounds, b: Bounds, c: Bounds | None = None) -> Bounds:
    a, b = (
        it.map(np.transpose) if step.get(flag) else it
        for it, flag in ((a, "transA"), (b, "transB"))
    )
    alpha, beta = step.get("alpha", 1), step.get("beta", 1)
    step.as_written &= alpha == beta == 1  # The standard does not say when they are applied
    sums = products(step, np.matmul, a.shape[1], a, b, bias=c)
    if alpha != 1:
        sums = loosen(bounds.multiply(loosen(sums, 2), Bounds.of(alpha, a.dtype)), 2)
    if c and beta != 1:
        c = loosen(bounds.multiply(c, Bounds.of(beta, a.dtype)), 2)
    return biased(step, sums, c)


def geometry(step: Step, kernel: tuple) -> tuple[np.ndarray, ...]:
    """The strides, the dilations, the extents of a window, and the padding before and after."""
    count = len(kernel)
    strides, dilations = (np.array(step.get(it, [1] * count)) for it in ("strides", "dilations"))
    pads = np.array(step.get("pads", [0] * 2 * count))
    return strides, dilations, (np.array(kernel) - 1) * dilations + 1, pads[:count], pads[count:]


def same_padding(step: Step, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    before = total // 2 if step.get("auto_pad") == "SAME_UPPER" else total - total // 2
    return before, total - before


def windows(step: Step, x: np.ndarray, kernel: tuple, padding, beyond=None) -> np.ndarray:
    """[batch, channels, positions..., taps]. `beyond` fills what only ceil_mode reaches."""
    strides, dilations, extents, before, after = geometry(step, kernel)
    sizes = np.array(x.shape[2:])
    if "SAME" in step.get("auto_pad", ""):
        before, after = same_padding(
            step, np.maximum((sizes - 1) // strides * strides + extents - sizes, 0)
        )
    room = sizes + before + after - extents
    counts = room // strides + 1
    if step.get("ceil_mode"):
        counts += (room % strides > 0) & (counts * strides < sizes + before)
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=padding)
    x = np.pad(
        x,
        [(0, 0), (0, 0), *((0, it) for it in strides)],
        constant_values=padding if beyond is None else beyond,
    )
    view = sliding_window_view(x, extents, tuple(range(2, x.ndim)))
    places = (
        slice(0, count * stride, stride) for count, stride in zip(counts, strides, strict=True)
    )
    taps = (slice(None, None, it) for it in dilations)
    return view[:, :, *places, *taps].reshape(*x.shape[:2], *counts, prod(kernel))


def convolution(step: Step, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    groups, seen = step.get("group", 1), windows(step, x, w.shape[2:], 0)
    places = seen.shape[2:-1]
    columns = np.moveaxis(seen, -1, 2).reshape(len(x), groups, w[0].size, prod(places))
    return (w.reshape(groups, -1, w[0].size) @ columns).reshape(len(x), len(w), *places)


@rule("Conv")
def convolve(step: Step, x: Bounds, w: Bounds, bias: Bounds | None = None) -> Bounds:
    spill = w.shape[2:] == (3, 3) and min(w.shape[:2]) >= 16
    sums = products(
        step, lambda *it: convolution(step, *it), prod(w.shape[1:]), x, w, bias=bias, spill=spill
    )
    return biased(step, sums, bias and per_channel(x, bias)[0])


@rule("ConvTranspose")
def spread(step: Step, x: Bounds, w: Bounds, bias: Bounds | None = None) -> Bounds:
    strides, dilations, extents, before, after = geometry(step, w.shape[2:])
    sizes, groups = np.array(x.shape[2:]), step.get("group", 1)
    whole = (sizes - 1) * strides + extents + step.get("output_padding", 0)
    if step.get("output_shape") or "SAME" in step.get("auto_pad", ""):
        before, after = same_padding(step, whole - step.get("output_shape", sizes * strides))

    def function(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        result = np.zeros((len(x), groups * w.shape[1], *whole))
        for tap in np.ndindex(w.shape[2:]):
            matrix = w[:, :, *tap].reshape(groups, -1, w.shape[1]).swapaxes(1, 2)
            part = matrix @ x.reshape(len(x), groups, -1, prod(sizes))
            first = tap * dilations
            places = map(slice, first, first + (sizes - 1) * strides + 1, strides)
            result[:, :, *places] += part.reshape(len(x), -1, *sizes)
        return result[:, :, *map(slice, before, whole - after)]

    sums = products(step, function, w.low.size // w.shape[1], x, w, bias=bias)
    return biased(step, sums, bias and per_channel(x, bias)[0])


@rule("AveragePool LpPool")
def pool(step: Step, x: Bounds) -> Bounds:
    kernel = step.get("kernel_shape")

    def add_up(terms: Bounds) -> Bounds:
        return summed(lambda it: windows(step, it, kernel, 0).sum(-1), prod(kernel), terms)

    if step.operator == "LpPool":
        return norm(x, step.get("p", 2), add_up)
    counted = windows(step, np.ones(x.shape), kernel, step.get("count_include_pad", 0), 0)
    return quotient(step, add_up(x), counted.sum(-1))


@rule("MaxPool")
def pool_maximum(step: Step, x: Bounds) -> list[Bounds]:
    kernel, least = step.get("kernel_shape"), bounds.range_of(x.dtype)[0]
    seen = x.map(lambda it: windows(step, it, kernel, least))
    peak = greatest(seen, (-1,), False)
    if len(step.types) == 1:
        return [peak]
    numbers = np.arange(x.low.size).reshape(x.shape)
    if step.get("storage_order"):
        numbers = numbers.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(
            0, 1, *range(len(x.shape) - 1, 1, -1)
        )
    tap = ranking(seen, -1, 1, True)
    places = np.take_along_axis(windows(step, numbers, kernel, -1), tap.low, -1)[..., 0]
    return [peak, Bounds.of(places, INT64, x.exact).freed(~tap.known[..., 0] | (places < 0))]


def centred(codes: Bounds, zero: Bounds | None, dtype: np.dtype = FLOAT32) -> Bounds:
    origin = zero.low.astype(FLOAT64) if zero else 0
    return replace(codes.map(lambda it: it.astype(FLOAT64) - origin), dtype=dtype)


def spread_over(step: Step, x: Bounds, parameter: Bounds | None) -> Bounds | None:
    """A scale or zero point of the tensor, of an axis or of blocks, in a shape that broadcasts."""
    if not parameter or not parameter.shape:
        return parameter
    axis = step.get("axis", 1) % len(x.shape)
    if block := step.get("block_size"):
        return parameter.map(lambda it: it.repeat(block, axis).take(range(x.shape[axis]), axis))
    return parameter.map(lambda it: it.reshape(-1, *[1] * (len(x.shape) - 1 - axis)))


@rule("DequantizeLinear")
def dequantise(step: Step, x: Bounds, scale: Bounds, zero: Bounds | None = None) -> Bounds:
    steps, scale = centred(x, spread_over(step, x, zero), step.dtype), spread_over(step, x, scale)
    if not np.array_equal(bounds.rounded(steps.low, step.dtype), steps.low, equal_nan=True):
        steps = loosen(steps)
    return step.settle(bounds.multiply(steps, scale), steps, scale)


def encode(steps: Bounds, zero: Bounds | None, dtype: np.dtype, saturate: bool = True) -> Bounds:
    """Rounds a number of steps to codes. The code of a NaN is undefined."""
    doubt = steps.free | np.isnan(steps.low)
    if is_float(dtype):
        top = bounds.largest(dtype) if saturate else np.inf
        ends = [bounds.rounded(it.clip(-top, top), dtype) for it in (steps.low, steps.high)]
        return replace(bounds.hull(ends, dtype), exact=steps.exact).freed(
            doubt | np.isinf(steps.magnitude)
        )
    limits, origin = ml_dtypes.iinfo(dtype), zero.low.astype(FLOAT64) if zero else 0
    codes = steps.map(
        lambda it: np.nan_to_num(np.rint(it) + origin).clip(limits.min, limits.max).astype(dtype)
    )
    return replace(codes, dtype=dtype).freed(doubt)


@rule("QuantizeLinear")
def quantise(step: Step, x: Bounds, scale: Bounds, zero: Bounds | None = None) -> Bounds:
    steps = bounds.divide(x, spread_over(step, x, scale))
    # The division is in the scale's type by the text, and in float32 in ONNX Runtime.
    steps = (
        step.settle(steps, x, roundings=4)
        if x.dtype == FLOAT32
        else loosen(steps, 4 * (not x.exact))
    )
    return encode(steps, spread_over(step, x, zero), step.dtype, step.get("saturate", 1))


@rule("DynamicQuantizeLinear")
def quantise_dynamically(step: Step, x: Bounds) -> list[Bounds]:
    least, most = np.float32(x.low.min(initial=0)), np.float32(x.low.max(initial=0))
    # For an input of zeros the formula divides by zero, and ONNX's test expects a scale of 1.
    scale = loosen(
        Bounds.of((most - least) / np.float32(255) if most > least else np.float32(1)), 2
    )
    zero = encode(loosen(bounds.divide(Bounds.of(-least), scale), 2), None, UINT8)
    codes = encode(loosen(bounds.divide(x, scale), 2), zero, UINT8).freed(~zero.known)
    doubt = not (
        x.known.all() and np.isfinite(x.low).all() and 0 < scale.low <= scale.high < np.inf
    )
    return [it.freed(doubt) for it in (codes, scale, zero)]


def integer_sums(step: Step, x: Bounds, w: Bounds, x_zero, w_zero) -> np.ndarray:
    if "MatMul" in step.operator:
        return centred(x, x_zero).low @ centred(w, w_zero).low
    w_zero = w_zero and w_zero.map(lambda it: it.reshape(-1, 1, 1, 1))
    return convolution(step, centred(x, x_zero).low, centred(w, w_zero).low)


@rule("ConvInteger MatMulInteger")
def multiply_integers(step: Step, x: Bounds, w: Bounds, x_zero=None, w_zero=None) -> Bounds:
    return Bounds.of(integer_sums(step, x, w, x_zero, w_zero), INT32)


@rule("QLinearConv QLinearMatMul")
def multiply_quantised(
    step: Step, x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias=None
) -> Bounds:
    """The sums may be of integers, or of the dequantised floats."""
    if step.operator == "QLinearConv":
        w_scale, bias = (it and per_channel(x, it)[0] for it in (w_scale, bias))
    factor, shift = x_scale.low * w_scale.low / scale.low, bias.low if bias else 0
    steps = (integer_sums(step, x, w, x_zero, w_zero) + shift) * factor
    terms = prod(w.shape[1:]) if step.operator == "QLinearConv" else w.shape[0]
    error = 8 * bounds.unit(FLOAT32) * (terms * 255**2 + abs(shift)) * factor
    return encode(Bounds(steps - error, steps + error, FLOAT32), zero, step.dtype)
