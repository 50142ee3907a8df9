"""Decoders too large for one ONNX message: a Llama of 1.2 billion random weights, and narrow forms.

Their weightless graph has each matrix as external data that does not exist.
"""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

from models import catalog, weightless

BLOCK = 32
# The root mean square of a product's output for a unit input.
GAIN = 0.7
# That of a random 4-bit code less its zero point.
CODE_DEVIATION = 4.6
# That of float8 weights and activations before their scales: a sixteenth of the largest code.
FLOAT8_DEVIATION = 28.0
# Values are made in pieces of this many, on all cores.
PIECE = 1 << 24


def weightless_llama(folder: Path = catalog.WEIGHTLESS) -> onnx.ModelProto:
    """PyTorch's export of Transformers' Llama at the size of Llama 3.2 1B, in float16."""
    path = folder / "llama_1b.onnx"
    if not path.exists():
        from models import export  # needs PyTorch

        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(export.export_llama_1b(), path)
    model = onnx.load(path, load_external_data=False)
    gathered = {node.input[0] for node in model.graph.node if node.op_type == "Gather"}
    for tensor in model.graph.initializer:
        if tensor.data_location == TensorProto.EXTERNAL:
            depth = tensor.dims[1 if tensor.name in gathered else 0]
            weightless.set_deviation(tensor, GAIN / depth**0.5)
    return model


def to_four_bits(model: onnx.ModelProto) -> None:
    """Makes each product with weights a MatMulNBits, as ONNX Runtime's quantiser does."""
    graph = model.graph
    tensors = {t.name: t for t in graph.initializer if weightless.deviation(t) is not None}
    shapes = {name: tuple(tensor.dims) for name, tensor in tensors.items()}
    for node in list(graph.node):
        if node.op_type == "Transpose" and node.input[0] in tensors:  # Tied embeddings
            shapes[node.output[0]] = shapes[node.input[0]][::-1]
            graph.node.remove(node)
        elif node.op_type == "MatMul" and (name := node.input[1]) in shapes:
            depth, columns = shapes[name]
            codes = graph.initializer.add(
                name=f"{name}.codes",
                data_type=TensorProto.UINT8,
                dims=[columns, depth // BLOCK, BLOCK // 2],
            )
            scales = graph.initializer.add(
                name=f"{name}.scales", data_type=TensorProto.FLOAT16, dims=[columns, depth // BLOCK]
            )
            weightless.set_deviation(codes, 0)
            weightless.set_deviation(scales, GAIN / depth**0.5 / CODE_DEVIATION)
            sizes = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
            node.op_type, node.domain = "MatMulNBits", "com.microsoft"
            node.input[1:] = [codes.name, scales.name]
            node.attribute.extend(helper.make_attribute(*pair) for pair in sizes.items())
            if name in tensors:
                graph.initializer.remove(tensors[name])
    if all(it.domain != "com.microsoft" for it in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def to_float8(model: onnx.ModelProto) -> None:
    """Rounds both operands of each product with weights, as `smalti quantize --to fp8` does."""
    graph = model.graph
    tensors = {t.name: t for t in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    made: set[str] = set()

    def constant(name: str, value: ArrayLike) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.float16), name))
        return name

    def add(operator: str, name: str, *inputs: str) -> str:
        if name not in made:
            made.add(name)
            nodes.append(helper.make_node(operator, inputs, [name]))
        return name

    unit, up = constant("fp8.unit", 1), constant("fp8.up", FLOAT8_DEVIATION)
    down, zero = constant("fp8.down", 1 / FLOAT8_DEVIATION), "fp8.zero"
    graph.initializer.append(helper.make_tensor(zero, TensorProto.FLOAT8E4M3FN, [], [0]))
    for node in graph.node:
        tensor = tensors.get(node.input[1]) if node.op_type == "MatMul" else None
        if tensor and (deviation := weightless.deviation(tensor)):
            x, w = node.input
            tensor.data_type = TensorProto.FLOAT8E4M3FN
            weightless.set_deviation(tensor, FLOAT8_DEVIATION)
            codes = add("QuantizeLinear", f"{x}.codes", add("Mul", f"{x}.up", x, up), unit, zero)
            steps = add("DequantizeLinear", f"{x}.steps", codes, unit, zero)
            scales = np.linspace(0.8, 1.2, tensor.dims[1])[None] * deviation / FLOAT8_DEVIATION
            weights = add("DequantizeLinear", f"{w}.steps", w, unit)
            node.input[0] = add("Mul", f"{x}.rounded", steps, down)
            node.input[1] = add("Mul", f"{w}.rounded", weights, constant(f"{w}.scales", scales))
        nodes.append(copy.copy(node))
    del graph.node[:]
    graph.node.extend(nodes)


def save_filled(model: onnx.ModelProto, path: Path) -> None:
    """Writes the model, and beside it uniform noise for each tensor that lacks values."""
    data = path.with_suffix(".data")
    pieces: list[tuple[int, int, float, DTypeLike]] = []  # An offset, a count, a deviation, a type
    end = 0
    for tensor in model.graph.initializer:
        if (deviation := weightless.deviation(tensor)) is None:
            continue
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        count = int(np.prod(tensor.dims))
        size = count * dtype.itemsize
        tensor.data_location = TensorProto.EXTERNAL
        del tensor.external_data[:], tensor.metadata_props[:]
        for key, value in {"location": data.name, "offset": end, "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
        for start in range(0, count, PIECE):
            offset = end + start * dtype.itemsize
            pieces.append((offset, min(PIECE, count - start), deviation, dtype))
        end += size

    def write(piece: tuple[int, int, float, DTypeLike]) -> None:
        offset, count, deviation, dtype = piece
        words = np.random.PCG64(offset).random_raw((count + 3) // 4).view(np.uint16)[:count]
        reach = deviation * 3**0.5
        values = np.linspace(-reach, reach, 1 << 16) if deviation > 0 else np.arange(1 << 16)
        os.pwrite(file.fileno(), values.astype(dtype)[words].view(np.uint8).data, offset)

    with data.open("wb") as file, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(write, pieces))
    onnx.save(model, path)
