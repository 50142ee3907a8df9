"""Says whether outputs are right, by carrying bounds through the graph node by node."""

import numpy as np
import onnx

from tests.differential.case import FLOAT32, FLOAT64, Case, is_float, reads_of
from tests.differential.judge import (  # noqa: F401  Each registers its rules
    bounds,
    exact_rules,
    layer_rules,
    pointwise_rules,
    sum_rules,
)
from tests.differential.judge.bounds import Bounds
from tests.differential.judge.step import RULES, Step, Undecided

DISCONTINUOUS = """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual
    Mod NonZero QuantizeLinear Round Sign TopK""".split()
# What keeps exact values exact, so that a decision depends on the last bit of what came before.
TRANSPARENT = f"""{exact_rules.MOVES} Abs Add AveragePool Cast Clip Conv ConvTranspose CumSum
    DequantizeLinear Div Einsum Gemm GlobalAveragePool MatMul Max MaxPool Min Mul Neg Reciprocal
    ReduceMax ReduceMean ReduceMin ReduceSum Relu Sqrt Sub Sum Where""".split()
# Products, and what can be folded into their weights and biases.
FOLDABLE = f"""{exact_rules.MOVES} Add BatchNormalization Conv ConvTranspose Div Einsum Gemm MatMul
    Mul Neg Sub Sum""".split()
# The rules that take integers too. For the other operators, integers leave no room for error.
ANY_TYPE = f"""{exact_rules.MOVES} ArgMax ArgMin BitCast Cast CastLike ConstantOfShape ConvInteger
    DequantizeLinear Equal EyeLike Greater GreaterOrEqual If Less LessOrEqual Loop MatMulInteger Max
    MaxPool Min NonZero OneHot QLinearConv QLinearMatMul ReduceMax ReduceMin Shape Size TopK
    Where""".split()
# For operators without a rule, in roundings of the largest input or result.
NORMWISE_ERROR = 256


def products_by_softmax(case: Case) -> set[str]:
    """Never exact, by docs/reference/numerics.md, so these ask nothing of their operands."""
    weights, products = set(), set()
    for node in case.model.graph.node:
        weighted = not weights.isdisjoint(node.input)
        if weighted and node.op_type in ("Einsum", "Gemm", "MatMul"):
            products.update(node.output)
        elif node.op_type in ("Exp", "Softmax") or (weighted and node.op_type in TRANSPARENT):
            weights.update(node.output)
    return products


def computed_as_written(case: Case) -> set[str]:
    """The values that reach a discontinuous operator, and lone sums and products of leaves."""
    types, needed, marked = case.types(), set(case.outputs), set()
    inexact = products_by_softmax(case)
    for node in reversed(case.model.graph.node):
        operator, result = node.op_type, node.output[0]
        if needed.isdisjoint(node.output) or operator in ("EyeLike", "Shape", "Size"):
            continue
        needed.update(node.input)
        decides = operator in DISCONTINUOUS or ("Cast" in operator and not is_float(types[result]))
        passes_on = operator in TRANSPARENT and result not in inexact
        if decides or (passes_on and not marked.isdisjoint(node.output)):
            marked.update(node.input)
        lone = operator in ("Add", "Mul", "Sub") and types.keys().isdisjoint(node.input)
        if operator == "QuantizeLinear" or (lone and result in case.outputs):
            marked.add(result)
    return marked


def normwise(step: Step, *inputs: Bounds) -> list[Bounds]:
    """The rule of last resort, for operators whose generators keep them well conditioned."""
    read = {name: step.values[name] for name in reads_of(step.node)}
    if not all(it.known.all() for it in read.values()):
        raise Undecided(f"{step.operator} of approximate values")
    results = step.evaluate({name: it.low for name, it in read.items()})
    floats = [*results, *(it.low for it in read.values() if is_float(it.dtype))]
    size = max(abs(it[np.isfinite(it)]).max(initial=1) for it in floats)
    # Attributes, coordinates and windows are float32 even in a model of float64.
    error = size * (NORMWISE_ERROR * bounds.unit(FLOAT32) + 8 * bounds.unit(step.dtype))
    ends = ((it.astype(FLOAT64) - error, it.astype(FLOAT64) + error) for it in results)
    return [Bounds(*map(np.asarray, it), dtype) for it, dtype in zip(ends, step.types, strict=True)]


def apply_rule(step: Step) -> list[Bounds]:
    inputs = [step.values[name] if name else None for name in step.node.input]
    chosen = normwise if step.node.domain else RULES.get(step.operator, normwise)
    if (
        not is_float(inputs[0].dtype)
        and step.operator not in ANY_TYPE
        and "Window" not in step.operator
    ):
        chosen = exact_rules.of_integers
    results = chosen(step, *inputs)
    return results if isinstance(results, list) else [results]


def distance_from_extreme(node: onnx.NodeProto, makers: dict, result: Bounds) -> Bounds:
    """x - min(x) is never negative and x - max(x) never positive, as x has only one rounding."""
    other = makers.get(node.input[-1]) if node.op_type == "Sub" and is_float(result.dtype) else None
    if (
        not other
        or other.op_type not in ("ReduceMax", "ReduceMin")
        or other.input[0] != node.input[0]
    ):
        return result
    if any(it.name == "keepdims" and not it.i for it in other.attribute):
        return result
    limit = np.maximum if other.op_type == "ReduceMin" else np.minimum
    return result.map(lambda it: limit(it, 0)).freed(result.free)


def enclose(case: Case, observed: dict[str, np.ndarray]) -> dict[str, Bounds]:
    """The bounds of each output that can be judged.

    A value has one rounding for all its readers. So where one has been `observed` as an output,
    whatever else reads it is held to that very result."""
    leaves, types = case.constants() | case.feed, case.types()
    values = {name: Bounds.of(array) for name, array in leaves.items()}
    strict, found, makers, terms = computed_as_written(case), {}, {}, {}
    for node in case.model.graph.node:
        if not values.keys() >= set(reads_of(node)):
            continue
        depth = max(terms.get(it, 0) for it in node.input)
        made = [types[it] for it in node.output]
        step = Step(node, case.opset, values, makers, made, node.output[0] in strict, depth)
        try:
            with np.errstate(all="ignore"):
                results = apply_rule(step)
        except Undecided:
            continue
        for name, result in zip(node.output, results, strict=True):
            makers[name], terms[name] = node, step.terms * (node.op_type in FOLDABLE)
            values[name] = found[name] = distance_from_extreme(node, makers, result)
            seen = observed.get(name)
            if seen is not None and not result.exact and complaint(name, seen, result) is None:
                values[name] = Bounds.of(seen, exact=False)
    return {name: found[name] for name in case.outputs if name in found}


def complaint(name: str, array: np.ndarray, allowed: Bounds) -> str | None:
    if (array.dtype, array.shape) != (allowed.dtype, allowed.shape):
        return (
            f"{name} is {array.dtype}{list(array.shape)}, not {allowed.dtype}{list(allowed.shape)}"
        )
    with np.errstate(all="ignore"):
        wrong = np.argwhere(~allowed.admits(array))
    if not len(wrong):
        return None
    place = tuple(wrong[0])
    low, high = allowed.low[place], allowed.high[place]
    wanted = f"{low}" if allowed.known[place] else f"from {low} to {high}"
    got = array.astype(allowed.low.dtype)[place]
    return f"{name}{wrong[0].tolist()} is {got}, not {wanted} ({len(wrong)} of {array.size} wrong)"
