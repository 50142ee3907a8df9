"""Operators that work element by element."""

import numpy as np

from tests.differential.case import FLOAT32, INTEGERS, STORED, STRING, code_of, is_float
from tests.differential.generate import data
from tests.differential.generate.draft import Draft, Misfit, draws, dtypes_of, schema_of


@draws("""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""")
def unary(g: Draft, operator: str):
    x = g.operand(operator)
    if operator == "Erf" and not is_float(x.dtype):
        raise Misfit("the standard does not say how the result becomes an integer")
    return g.node(
        operator,
        x,
        alpha=g.maybe(0.125, 0.3, 1.0, 2.5),
        beta=g.maybe(0.25, 0.6),
        gamma=g.maybe(0.5, 3.0),
        approximate=g.maybe("none", "tanh"),
        detect_negative=g.maybe(0, 1),
        detect_positive=g.maybe(0, 1),
    )


@draws("Shrink")
def shrink(g: Draft, operator: str):
    x = g.operand(operator)
    if not is_float(x.dtype):  # The standard does not say in which type an integer meets the bias
        x = g.tensor(x.dtype, x.shape, data.ORDINARY)
    return g.node(operator, x, lambd=g.maybe(1.0, 2.0) or 3.0, bias=g.maybe(0.0, 1.0))


@draws("""Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual Mul
    Or StringConcat Sub SwiGLU Xor""")
def binary(g: Draft, operator: str):
    x = g.operand(operator)
    y = g.tensor(x.dtype, x.shape) if operator == "SwiGLU" else g.partner(x)
    return g.node(operator, *g.pick([(x, y), (y, x)]), alpha=g.maybe(0.5, 1.702))


@draws("Div Mod")
def division(g: Draft, operator: str):
    x = g.operand(operator)
    if is_float(x.dtype):
        return g.node(operator, x, g.partner(x), fmod=g.pick([0, 1]) if g.opset >= 28 else 1)
    # Division by 0, and of the least integer by -1, is undefined.
    divisors = data.draw(g.random, x.dtype, g.narrowed(x.shape), g.styles)
    divisors = np.where((divisors == 0) | (divisors == -1), 7, divisors)
    return g.node(operator, x, g.leaf(divisors, x.dtype), fmod=g.maybe(0, 1))


@draws("Pow")
def power(g: Draft, operator: str):
    x = g.operand(operator)
    dtype = g.pick(g.types(operator, 1)) if g.opset >= 12 and g.chance(0.4) else x.dtype
    if not is_float(x.dtype):  # A power that an integer type cannot hold is undefined
        exponents = g.random.integers(0, 6, g.narrowed(x.shape))
        return g.node(operator, g.tensor(x.dtype, x.shape, data.ORDINARY), g.leaf(exponents, dtype))
    if is_float(dtype) and g.chance(0.6):
        return g.node(
            operator, x, g.constant(g.pick([-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4]), dtype)
        )
    return g.node(operator, x, g.tensor(dtype, g.narrowed(x.shape), constant=0.5))


@draws("BitShift")
def shift(g: Draft, operator: str):
    x = g.operand(operator)
    bits = 8 * x.dtype.itemsize  # Longer shifts are defined from opset 28
    counts = g.random.integers(0, bits + 3 * (g.opset >= 28), g.narrowed(x.shape))
    return g.node(operator, x, g.leaf(counts, x.dtype), direction=g.pick(["LEFT", "RIGHT"]))


@draws("Max Mean Min Sum")
def variadic(g: Draft, operator: str):
    x = g.operand(operator)
    count = 35 if g.chance(0.03) else g.between(0, 3)
    others = [g.partner(x) if g.opset >= 8 else g.tensor(x.dtype, x.shape) for _ in range(count)]
    return g.node(operator, x, *others)


@draws("PRelu")
def leaky(g: Draft, operator: str):
    x = g.operand(operator)
    return g.node(operator, x, g.weights(x.dtype, g.narrowed(x.shape)))


@draws("Clip")
def clip(g: Draft, operator: str):
    x = g.operand(operator)
    if g.opset < 11:
        return g.node(operator, x, min=g.pick([-1.5, 0.0]), max=g.pick([0.25, 6.0]))
    low, high = (g.maybe(g.weights(x.dtype, ()), g.constant(it, x.dtype)) for it in (0, 6))
    return g.node(operator, x, low, high)


@draws("Where")
def where(g: Draft, operator: str):
    x = g.operand("Identity")
    condition, y = g.partner(x, np.dtype(bool)), g.partner(x)
    return g.node(operator, condition, *g.pick([(x, y), (y, x)]))


@draws("Cast CastLike")
def cast(g: Draft, operator: str):
    x = g.operand(operator)
    dtype = g.pick(dtypes_of(schema_of(operator, g.opset).outputs[0]))
    if STRING in (x.dtype, dtype):
        raise Misfit("the standard does not fix how a number is spelt")
    if dtype in STORED and operator == "CastLike":
        return g.node(operator, x, g.tensor(dtype, g.shape(1)))
    if dtype in STORED:
        return g.cast(x, dtype)
    if x.dtype != FLOAT32:  # Whether a wider type is rounded once or twice is left open
        x = g.cast(x, FLOAT32)
    small = g.node(
        "Cast",
        x,
        to=code_of(dtype),
        saturate=g.maybe(0, 1) if "float8" in dtype.name else None,
        round_mode=g.maybe("up", "down", "nearest") if "e8m0" in dtype.name else None,
    )
    return g.cast(small, FLOAT32)


@draws("BitCast")
def reinterpret(g: Draft, operator: str):
    dtype = g.pick(INTEGERS)
    numbers = [it for it in STORED if it.kind not in "bO" and it.itemsize == dtype.itemsize]
    x = g.tensor(g.pick(numbers), g.shape(2), (data.normal, data.wide))
    return g.node(operator, x, to=code_of(g.pick(numbers) if x.dtype == dtype else dtype))


@draws("Dropout")
def dropout(g: Draft, operator: str):
    x = g.operand(operator)
    if g.opset < 12:
        return g.node(operator, x, ratio=g.maybe(0.25))
    training = g.chance(0.3)  # With a ratio of 0, so that nothing is random
    ratio = g.leaf(0 if training else 0.5, FLOAT32)
    return g.node(operator, x, ratio, g.maybe(g.leaf(training)), outputs=g.between(1, 2))


@draws("RegexFullMatch StringSplit")
def text(g: Draft, operator: str):
    return g.node(
        operator,
        g.operand(operator, 1, 2, empty=False),
        outputs=1 + (operator == "StringSplit"),
        pattern=g.pick(["a.*", "[a-z ]+", r"\d+", ""]),
        delimiter=g.maybe(",", " "),
        maxsplit=g.maybe(1, 2),
    )
