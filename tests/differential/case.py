"""A model with its inputs, and the element types that they can have."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

BOOL, STRING = np.dtype(bool), np.dtype(object)
INT8, UINT8, INT32, INT64 = map(np.dtype, ("int8", "uint8", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
# A model's inputs and outputs have these types. Smaller ones occur only inside it.
STORED = (*FLOATS, *INTEGERS, BOOL, STRING)


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def code_of(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def port(name: str, dtype: np.dtype, shape: tuple | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, code_of(dtype), shape)


def attributes_of(node: onnx.NodeProto) -> dict:
    values = {it.name: helper.get_attribute_value(it) for it in node.attribute}
    return {name: it.decode() if isinstance(it, bytes) else it for name, it in values.items()}


def reads_of(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in (it.g for it in node.attribute if it.HasField("g")):
        local = {it.name for it in (*graph.input, *graph.initializer)}
        local.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in reads_of(inner) if name not in local)


def model_of(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(opsets), 7)
    if any(node.domain for node in graph.node):
        opsets.append(helper.make_opsetid("com.microsoft", 1))
    return helper.make_model(graph, opset_imports=opsets, ir_version=version)


@dataclass
class Case:
    """The graph's name says what drew it, and its `value_info` has the type of every value."""

    model: onnx.ModelProto
    feed: dict[str, np.ndarray]

    @property
    def opset(self) -> int:
        return self.model.opset_import[0].version

    @property
    def outputs(self) -> list[str]:
        return [it.name for it in self.model.graph.output]

    def constants(self) -> dict[str, np.ndarray]:
        return {it.name: numpy_helper.to_array(it) for it in self.model.graph.initializer}

    def types(self) -> dict[str, np.dtype]:
        graph = self.model.graph
        return {
            it.name: helper.tensor_dtype_to_np_dtype(it.type.tensor_type.elem_type)
            for it in (*graph.value_info, *graph.output)
        }

    def save(self, folder: Path, text: bool = True) -> None:
        """Writes the model, also as text, and a NAME.pb for each input."""
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, folder / "model.onnx")
        if text:
            (folder / "model.onnxtxt").write_text(onnx.printer.to_text(self.model))
        for name, array in self.feed.items():
            onnx.save_tensor(numpy_helper.from_array(array, name), folder / f"{name}.pb")

    @staticmethod
    def load(folder: Path) -> "Case":
        model = onnx.load(folder / "model.onnx")
        tensors = (onnx.load_tensor(folder / f"{it.name}.pb") for it in model.graph.input)
        return Case(model, {it.name: numpy_helper.to_array(it) for it in tensors})
