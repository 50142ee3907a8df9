"""Times loading and running graphs of 5,000 and of 50,000 nodes, with no cached code.

Exits with 1 if a result is wrong.
"""

import argparse
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from models.command import DEFAULT_BINARY, Smalti
from models.samples import Tensors

WIDTH = 16
TOLERANCE = 1e-3


class Builder:
    """A graph from `x`, of any number of rows, in which each node has one output."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.rows = 3  # Of the input that it is tried on
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str, axis: int | None = None) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"v{len(self.nodes)}"], axis=axis))
        return str(self.nodes[-1].output[0])

    def weight(self, spread: float, *shape: int) -> str:
        return self.constant(np.asarray(self.random.normal(0, spread, shape), np.float32))

    def constant(self, values: NDArray[Any]) -> str:
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return str(self.weights[-1].name)

    def model(self) -> onnx.ModelProto:
        self.nodes[-1].output[0] = "y"
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", WIDTH])
        y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, None])
        graph = helper.make_graph(self.nodes, "large", [x], [y], self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def chain(graph: Builder, nodes: int) -> None:
    """Elementwise operators, each reading the one before."""
    value = "x"
    for _ in range(nodes // 4):
        value = graph.add("Neg", graph.add("Add", value, graph.weight(0.1, WIDTH)))
        value = graph.add("Abs", graph.add("Sub", value, "x"))


def varied(graph: Builder, nodes: int) -> None:
    """The same in no regular order, with transcendental functions and many scalars."""
    value = "x"
    for _ in range(nodes // 2):
        value = graph.add(graph.random.choice(["Tanh", "Sigmoid", "Erf", "Sin", "Softplus"]), value)
        other = graph.weight(1) if graph.random.random() < 0.8 else "x"
        value = graph.add(graph.random.choice(["Add", "Sub", "Mul"]), value, other)


def growing(graph: Builder, nodes: int) -> None:
    """Each Concat lengthens the last, as a decoder's unrolled loop does, and all of it is used."""
    value = "x"
    for _ in range(nodes // 2):
        value = graph.add("Tanh", graph.add("Concat", value, "x", axis=1))


def recurrent(graph: Builder, nodes: int) -> None:
    """An unrolled RNN, whose steps share their weights, each read one row and are all stacked."""
    graph.rows = nodes // 5
    across, into = graph.weight(0.2, WIDTH, WIDTH), graph.weight(0.2, WIDTH, WIDTH)
    states = [graph.weight(1, 1, WIDTH)]
    for step in range(graph.rows):
        row = graph.add("Gather", "x", graph.constant(np.array([step])))
        terms = graph.add("MatMul", states[-1], across), graph.add("MatMul", row, into)
        states.append(graph.add("Tanh", graph.add("Add", *terms)))
    graph.add("Concat", *states[1:], axis=0)


def wide(graph: Builder, nodes: int) -> None:
    """Short branches from the input, which one node sums."""
    branches = [graph.add("Mul", "x", graph.weight(1, WIDTH)) for _ in range(nodes // 2)]
    graph.add("Sum", *(graph.add("Relu", branch) for branch in branches))


def residual(graph: Builder, nodes: int) -> None:
    """Dense layers, each added to its own input."""
    value = "x"
    for _ in range(nodes // 4):
        product = graph.add("MatMul", value, graph.weight(0.001, WIDTH, WIDTH))
        layer = graph.add("Tanh", graph.add("Add", product, graph.weight(0.01, WIDTH)))
        value = graph.add("Add", value, layer)


KINDS: dict[str, Callable[[Builder, int], None]] = {
    f.__name__: f for f in (chain, varied, growing, recurrent, wide, residual)
}


def prepare(kind: str, nodes: int, folder: Path, binary: Path) -> tuple[Smalti, Tensors]:
    """Writes a graph and its input. Gives their command, and what ONNX's reference computes."""
    graph = Builder()
    KINDS[kind](graph, nodes)
    model = graph.model()
    x = graph.random.standard_normal((graph.rows, WIDTH), np.float32)
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "x.npy", x)
    command = Smalti(binary, folder / "model.onnx", {"x": folder / "x.npy"}, ["--device", "cpu"])
    (y,) = ReferenceEvaluator(model).run(None, {"x": x})
    return command, {"y": np.asarray(y)}


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(kind: str, nodes: int, binary: Path) -> tuple[float, float]:
    """The CPU seconds of `smalti run`, and its error."""
    with tempfile.TemporaryDirectory() as folder:
        command, expected = prepare(kind, nodes, Path(folder), binary)
        os.environ["SMALTI_CACHE_DIR"] = folder
        start = children_seconds()
        error = command.error(expected)
        return children_seconds() - start, error


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.benchmark.large_graphs", description=__doc__
    )
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--nodes", type=int, default=5000, help="of the smaller graph")
    parser.add_argument("--smalti", type=Path, default=DEFAULT_BINARY)
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"there is no graph named {', '.join(sorted(unknown))}")
    sizes = (args.nodes, args.nodes * 10)
    print(f"| Graph | {sizes[0]:,} nodes, s | {sizes[1]:,} nodes, s | Ratio | Error |")
    print("|---|--:|--:|--:|--:|")
    failed = False
    for kind in args.kinds:
        (small, first), (large, second) = (measure(kind, size, args.smalti) for size in sizes)
        failed |= not (first <= TOLERANCE and second <= TOLERANCE)
        print(
            f"| {kind} | {small:.2f} | {large:.1f} | {large / small:.1f} | {second:.0e} |",
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
