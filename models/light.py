"""The nine classic image networks among ONNX's own tests, with seeded random weights.

As shipped, each weight is one value repeated, so the output is the same for every input and class.
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper


def refilled(name: str) -> onnx.ModelProto:
    """The network up to its logits."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {name: x.shape for name, x in stored.items() if x.dtype == np.float32}
    nodes = []
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = tuple(stored[node.input[0]].tolist())
        elif node.op_type == "Softmax":
            graph.output[0].name = node.input[0]
        else:
            nodes.append(node)

    factors = {node.input[1] for node in nodes if node.op_type == "Mul"}
    factors |= {node.input[0] for node in nodes if node.output[0] in factors}
    factors |= {name for n in nodes if n.op_type == "BatchNormalization" for name in n.input[1::3]}
    random = np.random.default_rng(0)
    stored |= {name: _weight(shape, name in factors, random) for name, shape in shapes.items()}

    used = {name for node in nodes for name in node.input}
    image = next(value for value in graph.input if value.name not in stored)
    weights = [numpy_helper.from_array(x, name) for name, x in stored.items() if name in used]
    # At this age of the format, every initializer is an input too.
    inputs = [image, *(helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in weights)]
    graph.CopyFrom(helper.make_graph(nodes, name, inputs, graph.output, weights))
    return model


def _weight(
    shape: tuple[int, ...], factor: bool, random: np.random.Generator
) -> NDArray[np.float32]:
    """A scale or variance near one, a small offset, or a matrix that keeps a signal's power."""
    noise = random.random(shape, np.float32) * 2 - 1
    inputs = [size for size in shape if size > 1][1:]
    if inputs:
        return noise * np.float32((6 / np.prod(inputs)) ** 0.5)
    return noise * 0.1 + factor
