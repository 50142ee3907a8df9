"""A graph that is being drawn, and the random choices that go into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from tests.differential.case import (
    FLOAT32,
    INT64,
    STORED,
    STRING,
    Case,
    code_of,
    model_of,
    port,
    reads_of,
)
from tests.differential.generate import data

LARGEST = 300_000  # Elements of a value
# Around the widths of vectors and warps.
LONG_SIZES = (7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 129, 257, 1030)

OPERATORS: dict[str, Callable] = {}


def draws(names: str) -> Callable:
    """Registers a function that adds a node of any of these operators to a draft."""

    def register(function: Callable) -> Callable:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Misfit(Exception):
    """The choices so far make no valid model."""


@dataclass(frozen=True)
class Value:
    name: str
    dtype: np.dtype
    shape: tuple | None  # None if it depends on data

    @property
    def rank(self) -> int:
        return len(self.shape)


@cache
def schema_of(operator: str, opset: int) -> defs.OpSchema:
    if not defs.has(operator, opset) or defs.get_schema(operator, opset).deprecated:
        raise Misfit(f"opset {opset} has no {operator}")
    return defs.get_schema(operator, opset)


def dtypes_of(parameter: defs.OpSchema.FormalParameter) -> list[np.dtype]:
    names = sorted(it[7:-1].upper() for it in parameter.types if it.startswith("tensor("))
    return [helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, it)) for it in names]


class Draft:
    def __init__(self, random: np.random.Generator, opset: int, styles: tuple) -> None:
        self.random, self.opset, self.styles = random, opset, styles
        self.nodes: list[onnx.NodeProto] = []
        self.leaves: dict[str, np.ndarray] = {}
        self.constants: set[str] = set()
        self.results: list[Value] = []
        self.operands: list[Value] = []  # What further nodes may read
        self.favourite: np.dtype | None = None  # The type of new operands, where it is allowed

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def pick(self, choices: Sequence):
        if not choices:
            raise Misfit("nothing to choose from")
        return choices[self.random.integers(len(choices))]

    def maybe(self, *choices):
        """One of the choices, or None for an attribute or input that is left out."""
        return self.pick([None, *choices])

    def between(self, low: int, high: int) -> int:
        return self.pick(range(low, high + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def size(self, empty: bool = True) -> int:
        if empty and self.chance(0.025):
            return 0
        return self.pick(LONG_SIZES) if self.chance(0.25) else self.between(1, 6)

    def shape(self, rank: int, empty: bool = True) -> tuple:
        sizes = [self.size(empty) for _ in range(rank)]
        while prod(max(size, 1) for size in sizes) > 6000:
            sizes[self.random.integers(rank)] = self.between(1, 3)
        return tuple(sizes)

    def axis(self, rank: int) -> int:
        return self.spell(self.between(0, rank - 1), rank)

    def axes(self, rank: int, least: int = 1) -> list[int]:
        chosen = self.random.permutation(rank)[: self.between(least, rank)]
        return [self.spell(int(axis), rank) for axis in chosen]

    def spell(self, axis: int, rank: int) -> int:
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def has(self, operator: str, name: str) -> bool:
        schema = schema_of(operator, self.opset)
        return name in schema.attributes or any(it.name == name for it in schema.inputs)

    def types(self, operator: str, position: int = 0) -> list[np.dtype]:
        parameter = schema_of(operator, self.opset).inputs[position]
        return [it for it in dtypes_of(parameter) if it in STORED]

    def type(self, operator: str, position: int = 0) -> np.dtype:
        allowed = self.types(operator, position)
        if self.favourite is not None and self.favourite in allowed:
            return self.favourite
        return FLOAT32 if FLOAT32 in allowed and self.chance(0.25) else self.pick(allowed)

    def leaf(self, values, dtype: np.dtype | None = None, constant: float = 0.5) -> Value:
        """An initializer, with the probability `constant`, or else an input."""
        array = np.asarray(values, dtype)
        if array.size > LARGEST:
            raise Misfit("too large")
        fixed = array.dtype not in STORED or self.chance(constant)
        name = f"{'c' if fixed else 'x'}{len(self.leaves)}"
        self.leaves[name] = array
        if fixed:
            self.constants.add(name)
        return Value(name, array.dtype, array.shape)

    def constant(self, values, dtype: np.dtype | None = None) -> Value:
        return self.leaf(values, dtype, 1)

    def ints(self, values, dtype: np.dtype = INT64) -> Value:
        return self.leaf(values, dtype, 0.85)

    def tensor(self, dtype: np.dtype, shape: Sequence, styles: tuple = (), constant: float = 0.1):
        if prod(shape) > LARGEST:
            raise Misfit("too large")
        array = data.draw(self.random, dtype, tuple(shape), styles or self.styles)
        return self.leaf(array, constant=constant)

    def weights(self, dtype: np.dtype, shape: Sequence) -> Value:
        styles = data.EXACT if self.styles == data.EXACT else data.ORDINARY
        return self.tensor(dtype, shape, styles, 0.85)

    def existing(self, fits: Callable[[Value], bool]) -> Value | None:
        """A value to read again, more often a recent one."""
        fitting = [it for it in self.operands if fits(it)]
        if not fitting:
            return None
        return fitting[-1] if self.chance(0.6) else self.pick(fitting)

    def operand(self, operator: str, least: int = 0, most: int = 5, empty: bool = True) -> Value:
        """A first input for the operator, whose rank is from `least` to `most`."""
        allowed = self.types(operator)
        found = self.existing(
            lambda it: it.dtype in allowed and least <= it.rank <= most and (empty or all(it.shape))
        )
        if found:
            return found
        rank = self.pick([it for it in (0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5) if least <= it <= most])
        self.operands.append(self.tensor(self.type(operator), self.shape(rank, empty)))
        return self.operands[-1]

    def narrowed(self, shape: tuple) -> tuple:
        """A shape that broadcasts to this one."""
        if self.chance(0.4):
            return shape
        return tuple(self.pick([1, it]) for it in shape[self.between(0, len(shape)) :])

    def partner(self, x: Value, dtype: np.dtype | None = None) -> Value:
        """A value that broadcasts with x."""
        dtype = x.dtype if dtype is None else dtype

        def fits(it: Value) -> bool:
            pairs = zip(reversed(it.shape), reversed(x.shape), strict=False)
            return it != x and it.dtype == dtype and all(a == b or 1 in (a, b) for a, b in pairs)

        if self.chance(0.6) and (found := self.existing(fits)):
            return found
        if dtype == x.dtype and self.chance(0.05):
            return x
        grown = tuple(self.between(1, 4) if it == 1 else it for it in x.shape)
        shape = self.narrowed(grown if self.chance(0.2) else x.shape)
        return self.tensor(dtype, shape, constant=0.5)

    def node(self, operator: str, *inputs: Value | None, outputs: int = 1, **named):
        """Adds a node, and returns its result, or a list if it has several.

        Each of `named` becomes an attribute or an input, as the opset has it. One that is None, or
        that the opset lacks, is left out."""
        schema = schema_of(operator, self.opset)
        named = {name: it for name, it in named.items() if it is not None}
        given = list(inputs)
        for parameter in schema.inputs[len(inputs) :]:
            it = named.get(parameter.name)
            given.append(it if it is None or isinstance(it, Value) else self.ints(it))
        node = self.unchecked(operator, given, outputs)
        for name in sorted(named.keys() & schema.attributes.keys()):
            kind = int(schema.attributes[name].type)
            node.attribute.append(helper.make_attribute(name, named[name], attr_type=kind))
        known = {it.name: it for it in (*self.operands, *given) if it}
        types = {name: port(name, it.dtype, it.shape).type for name, it in known.items()}
        small = {
            name: numpy_helper.from_array(self.leaves[name])
            for name in node.input
            if name in self.leaves and self.leaves[name].size <= 16
        }
        try:
            opsets = [helper.make_opsetid("", self.opset)]
            inferred = shape_inference.infer_node_outputs(schema, node, types, small, None, opsets)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise Misfit(str(error)) from error
        results = [value_of(name, inferred.get(name), given[0]) for name in node.output]
        return self.append(node, results)

    def contrib(self, operator: str, inputs: list, results: list[tuple], **attributes):
        """Adds a node of com.microsoft, given the type and shape of each result."""
        node = self.unchecked(operator, inputs, len(results), domain="com.microsoft", **attributes)
        pairs = zip(node.output, results, strict=True)
        return self.append(node, [Value(name, dtype, shape) for name, (dtype, shape) in pairs])

    def unchecked(self, operator: str, inputs: list, outputs: int, **attributes) -> onnx.NodeProto:
        reads = [it.name if it else "" for it in inputs]
        while reads and not reads[-1]:
            reads.pop()
        writes = [f"v{len(self.results) + i}" for i in range(outputs)]
        return helper.make_node(operator, reads, writes, **attributes)

    def append(self, node: onnx.NodeProto, results: list[Value]):
        if any(prod(it.shape or ()) > LARGEST for it in results):
            raise Misfit("too large")
        self.nodes.append(node)
        self.results += results
        self.operands += [it for it in results if it.shape is not None and it.dtype != STRING]
        return results if len(results) > 1 else results[0]

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        return self.node("Cast", x, to=code_of(dtype))

    def finish(self, name: str) -> Case:
        """Whatever nothing reads is an output, and at times so are some other values."""
        read = {name for node in self.nodes for name in reads_of(node)}
        exposure = self.pick([0, 0, 0, 0.15, 0.5])
        outputs = [
            it
            for it in self.results
            if it.dtype in STORED and (it.name not in read or self.chance(exposure))
        ]
        if not outputs:
            raise Misfit("no outputs")
        leaves = {name: array for name, array in self.leaves.items() if name in read}
        feed = {name: array for name, array in leaves.items() if name not in self.constants}
        symbolic, shared = self.pick([0, 0, 0.3, 1]), self.chance(0.7)

        def declared(name: str, axis: int, size: int) -> int | str:
            if not self.chance(symbolic):
                return size
            return f"n{size}" if shared else f"{name}_{axis}"

        graph = helper.make_graph(
            self.nodes,
            name,
            [
                port(name, array.dtype, [declared(name, *it) for it in enumerate(array.shape)])
                for name, array in feed.items()
            ],
            [port(it.name, it.dtype) for it in outputs],
            [numpy_helper.from_array(leaves[it], it) for it in leaves if it not in feed],
            value_info=[port(it.name, it.dtype) for it in self.results if it not in outputs],
        )
        return Case(model_of(graph, self.opset), feed)


def value_of(name: str, inferred: onnx.TypeProto | None, first: Value | None) -> Value:
    if inferred is None or not inferred.tensor_type.elem_type:  # Some functions infer nothing
        return Value(name, first.dtype, None)
    tensor = inferred.tensor_type
    known = tensor.HasField("shape") and all(it.HasField("dim_value") for it in tensor.shape.dim)
    shape = tuple(it.dim_value for it in tensor.shape.dim) if known else None
    if min(shape or [0]) < 0:
        raise Misfit("a negative size")
    return Value(name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)
