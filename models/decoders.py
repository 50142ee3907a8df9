"""Decoders too large for one ONNX message: a Llama of 1.2 billion random weights, and 4-bit forms.

Their weightless graph has each matrix as external data that does not exist.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from models import catalog, weightless

BLOCK = 32
# The root mean square of a product's output for a unit input.
GAIN = 0.7
# That of a random 4-bit code less its zero point.
CODE_DEVIATION = 4.6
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
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def save_filled(model: onnx.ModelProto, path: Path) -> None:
    """Writes the model, and beside it uniform noise for each tensor that lacks values."""
    data = path.with_suffix(".data")
    pieces: list[tuple[int, int, float]] = []  # An offset, a count of 16-bit words, a deviation
    end = 0
    for tensor in model.graph.initializer:
        if (deviation := weightless.deviation(tensor)) is None:
            continue
        width = 1 if tensor.data_type == TensorProto.UINT8 else 2
        size = int(np.prod(tensor.dims)) * width
        tensor.data_location = TensorProto.EXTERNAL
        del tensor.external_data[:], tensor.metadata_props[:]
        for key, value in {"location": data.name, "offset": end, "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
        for start in range(0, size, 2 * PIECE):
            pieces.append((end + start, min(PIECE, (size - start) // 2), deviation))
        end += size

    def write(piece: tuple[int, int, float]) -> None:
        offset, count, deviation = piece
        words = np.random.PCG64(offset).random_raw((count + 3) // 4).view(np.uint16)[:count]
        reach = deviation * 3**0.5
        halves = np.linspace(-reach, reach, 1 << 16).astype(np.float16).view(np.uint16)
        os.pwrite(file.fileno(), (halves[words] if deviation > 0 else words).data, offset)

    with data.open("wb") as file, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(write, pieces))
    onnx.save(model, path)
