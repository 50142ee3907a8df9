"""One operator at one shape: its ONNX model, its data, and the same computation in PyTorch."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from models.samples import Tensors

Shape = tuple[int, ...]
Literal = Sequence[int] | NDArray[Any]
Peer = Callable[..., Any]  # takes the module torch, the inputs and the weights


@dataclass(frozen=True)
class Operand:
    """Normal numbers times `scale`, or indices below `below`."""

    shape: Shape
    scale: float = 1
    below: int | None = None

    def data(self, generator: np.random.Generator, real: type[np.floating[Any]]) -> NDArray[Any]:
        if self.below is not None:
            return generator.integers(0, self.below, self.shape)
        return (generator.standard_normal(self.shape, np.float32) * self.scale).astype(real)


def weights(*shape: int, summed: int) -> Operand:
    """Scaled so that a sum of `summed` products stays near one."""
    return Operand(shape, summed**-0.5)


@dataclass
class Draw:
    label: str
    nodes: str  # in ONNX's text syntax; they compute `y`
    inputs: dict[str, Operand]
    peer: Peer
    weights: dict[str, Operand] = field(default_factory=dict)
    literals: dict[str, Literal] = field(default_factory=dict)
    operations: int = 0  # with a multiply-add as two
    results: int = 0  # the elements of `y`, where they can outnumber the operands'
    symbolic: bool = False  # whether the first input's sizes, at `free`, are left open
    free: Shape = ()

    @property
    def elements(self) -> int:
        operands = [*self.inputs.values(), *self.weights.values()]
        return self.results + sum(math.prod(it.shape) for it in operands)

    def tensors(self, real: type[np.floating[Any]]) -> tuple[Tensors, Tensors]:
        """The inputs and the weights."""
        generator = np.random.default_rng(0)
        inputs, learned = (
            {name: it.data(generator, real) for name, it in operands.items()}
            for operands in (self.inputs, self.weights)
        )
        return inputs, learned

    def model(self, inputs: Tensors, learned: Tensors) -> onnx.ModelProto:
        header = '<ir_version: 10, opset_import: ["" : 23]>'
        model = onnx.parser.parse_model(f"{header} sweep () => () {{ {self.nodes} }}")
        for position, (name, value) in enumerate(inputs.items()):
            free = self.free if self.symbolic and position == 0 else ()
            shape = [f"n{i}" if i in free else size for i, size in enumerate(value.shape)]
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        for name, constant in {**learned, **self.literals}.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(constant), name))
        model.graph.output.append(helper.make_empty_tensor_value_info("y"))
        return onnx.shape_inference.infer_shapes(model)

    def channels_last(self) -> "Draw":
        """The same, with `x` and `y` laid out as they are between two convolutions."""
        batch, channels, *pixels = self.inputs["x"].shape
        rank = 2 + len(pixels)
        first, last = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
        inner = self.nodes.replace("(x", "(first").replace("y =", "result =")
        return Draw(
            f"{self.label} channels-last",
            f"first = Transpose<perm = {first}>(x) {inner} y = Transpose<perm = {last}>(result)",
            {**self.inputs, "x": Operand((batch, *pixels, channels))},
            lambda torch, x, *rest: self.peer(torch, x.permute(first), *rest).permute(last),
            self.weights,
            self.literals,
            self.operations,
            self.results,
            free=tuple(last.index(axis) for axis in self.free),
        )


class Dice(random.Random):
    def size(self, least: int, most: int) -> int:
        """Evenly spread in its logarithm. Most sizes in real networks are round; some are odd."""
        size = round(math.exp(self.uniform(math.log(least), math.log(most))))
        if self.random() < 0.25:
            return size
        unit = 1 << max(size.bit_length() - 2, 0)
        return max(size // unit * unit, least)

    def pixels(self) -> Shape:
        rank = self.choice([1, 2, 2, 2, 3])
        side = self.size(*{1: (50, 100_000), 2: (7, 1024), 3: (8, 128)}[rank])
        return (side,) * rank

    def layout(self, draw: Draw) -> Draw:
        return draw.channels_last() if self.random() < 0.5 else draw


def spelt(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
