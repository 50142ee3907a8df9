"""Quantisation, and products of integers."""

import ml_dtypes
import numpy as np

from tests.differential.case import FLOAT32, INT8, INT32, UINT8, code_of, is_float
from tests.differential.generate import data
from tests.differential.generate.draft import Draft, Value, draws, dtypes_of, schema_of
from tests.differential.generate.layers import filters, window


def scale(g: Draft, shape=(), dtype: np.dtype = FLOAT32, around: float = 1) -> Value:
    """Powers of two make ties; other numbers make near misses of them."""
    round_ = g.random.choice([0.25, 0.5, 1, 2], shape) * 2.0 ** np.round(np.log2(around))
    return g.leaf(g.pick([round_, g.random.uniform(0.3, 3, shape) * around]), dtype, 0.9)


def zero_point(g: Draft, dtype: np.dtype, shape=()) -> Value:
    if is_float(dtype) or dtype == INT32:
        return g.constant(np.zeros(shape), dtype)
    limits = ml_dtypes.iinfo(dtype)
    usual = np.full(shape, g.pick([0, limits.min, (limits.min + limits.max + 1) // 2]))
    anything = g.random.integers(limits.min, limits.max + 1, shape)
    return g.leaf(g.pick([usual, anything]).astype(dtype), constant=0.9)


def codes(g: Draft, dtype: np.dtype, shape, constant: float = 0.1) -> Value:
    return g.tensor(dtype, shape, (data.normal,) if is_float(dtype) else (data.wide,), constant)


def granularity(g: Draft, shape: tuple) -> tuple[tuple, dict]:
    """The shape of a scale for the tensor, an axis or blocks, and the attributes that say which."""
    if g.opset < 13 or not shape or g.chance(0.4):
        return (), {}
    axis, block = g.axis(len(shape)), g.pick([2, 3, 16, 32])
    if g.opset < 21 or len(shape) < 2 or g.chance(0.5):
        return (shape[axis],), {"axis": axis}
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // block)
    return tuple(blocks), {"axis": axis, "block_size": block}


@draws("QuantizeLinear")
def quantise(g: Draft, operator: str):
    x = g.operand(operator, empty=False)
    x = x if is_float(x.dtype) else g.cast(x, FLOAT32)
    dtype = g.pick([INT8, UINT8, g.pick(dtypes_of(schema_of(operator, g.opset).outputs[0]))])
    shape, named = granularity(g, x.shape)
    step, zero = scale(g, shape, x.dtype, g.pick([1, 0.02])), zero_point(g, dtype, shape)
    if g.opset >= 21 and g.chance(0.2):
        codes = g.node(operator, x, step, output_dtype=code_of(dtype), **named)
        return g.node("DequantizeLinear", codes, step, **named)
    saturate = g.maybe(0, 1) if "float8" in dtype.name else None
    codes = g.node(operator, x, step, zero, saturate=saturate, **named)
    if dtype in (INT8, UINT8) and g.chance(0.5):
        return codes
    return g.node("DequantizeLinear", codes, step, zero, **named)


@draws("DequantizeLinear")
def dequantise(g: Draft, operator: str):
    dtype = g.pick(dtypes_of(schema_of(operator, g.opset).inputs[0]))
    x = codes(g, dtype, g.shape(g.between(1, 3), empty=False), 0.4)
    shape, named = granularity(g, x.shape)
    step = scale(g, shape, g.type(operator, 1), 0.1)
    return g.node(operator, x, step, g.maybe(zero_point(g, dtype, shape)), **named)


@draws("DynamicQuantizeLinear")
def quantise_dynamically(g: Draft, operator: str):
    x = g.operand(operator, 1, empty=False)
    if g.chance(0.3):
        x = g.leaf(np.full(x.shape, g.pick([0, 0, 1.5, -2])), FLOAT32, 0.1)
    return g.node(operator, x, outputs=3)


def byte_operands(g: Draft, operator: str) -> tuple[Value, Value, dict]:
    """Activations, weights, and the attributes of their product."""
    left, right = g.pick([INT8, UINT8, UINT8]), g.pick([INT8, INT8, UINT8])
    if "MatMul" in operator:
        x = codes(g, left, g.shape(g.between(2, 3), empty=False))
        return x, codes(g, right, (x.shape[-1], g.size(empty=False)), 0.85), {}
    x = codes(g, left, (g.between(1, 2), g.pick([1, 3, 4, 16, 17]), *g.several(2, 3, 10)))
    named, (groups, features) = window(g, operator, x.shape[2:]), filters(g, x.shape[1])
    w = codes(g, right, (features, x.shape[1] // groups, *named["kernel_shape"]), 0.85)
    return x, w, named | {"group": groups}


@draws("ConvInteger MatMulInteger")
def multiply_integers(g: Draft, operator: str):
    x, w, named = byte_operands(g, operator)
    shape = g.pick([(), w.shape[:1] if named else w.shape[1:]])
    zeros = g.maybe(zero_point(g, x.dtype)), g.maybe(zero_point(g, w.dtype, shape))
    return g.node(operator, x, w, *zeros, **named)


@draws("QLinearConv QLinearMatMul")
def multiply_quantised(g: Draft, operator: str):
    x, w, named = byte_operands(g, operator)
    shape = g.pick([(), w.shape[:1] if named else w.shape[1:]])
    left = x, scale(g, around=0.03), zero_point(g, x.dtype)
    right = w, scale(g, shape, around=0.03), zero_point(g, w.dtype, shape)
    result = scale(g, around=0.5), zero_point(g, x.dtype)
    bias = g.maybe(g.leaf(g.several(w.shape[0], -9000, 9000), INT32, 0.9)) if named else None
    return g.node(operator, *left, *right, *result, B=bias, **named)
