"""Graphs without their weights, small enough to carry to a machine with no network.

A weightless graph is an ONNX file in which each weight matrix keeps its name and shape and, in
place of its data, a standard deviation. Its values follow from those three alone. Biases, the
scales of norms and structural constants stay as they are.
"""

import zlib

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

_DEVIATION = "smalti.deviation"


def strip(model: onnx.ModelProto) -> None:
    """Replaces each weight matrix's data with its standard deviation."""
    for tensor in model.graph.initializer:
        is_matrix = sum(size > 1 for size in tensor.dims) >= 2 and deviation(tensor) is None
        if tensor.data_type != onnx.TensorProto.FLOAT or not is_matrix:
            continue
        values = numpy_helper.to_array(tensor)
        # A constant of few distinct values, such as a window mask, is structure and not weight.
        if len(np.unique(values.ravel()[:4096])) > 16:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
            set_deviation(tensor, float(values.std()))


def refill(model: onnx.ModelProto) -> None:
    """Makes a weightless graph an ordinary model."""
    for tensor in model.graph.initializer:
        if deviation(tensor) is not None:
            tensor.raw_data = values_of(tensor).tobytes()
            del tensor.metadata_props[:]


def deviation(tensor: onnx.TensorProto) -> float | None:
    """None if the tensor holds its data."""
    return next((float(e.value) for e in tensor.metadata_props if e.key == _DEVIATION), None)


def set_deviation(tensor: onnx.TensorProto, value: float) -> None:
    del tensor.metadata_props[:]
    tensor.metadata_props.add(key=_DEVIATION, value=repr(value))


def values_of(tensor: onnx.TensorProto) -> NDArray[np.float32]:
    """The tensor's own data, or the uniform noise that stands for it."""
    scale = deviation(tensor)
    if scale is None:
        return numpy_helper.to_array(tensor)
    # Unlike its distributions, NumPy's raw bits are the same in every release, and they are fast.
    count = int(np.prod(tensor.dims))
    bits = np.random.PCG64(zlib.crc32(tensor.name.encode())).random_raw((count + 3) // 4)
    noise = bits.view(np.int16)[:count].reshape(tensor.dims)
    return np.asarray(noise * np.float32(scale * 3**0.5 / 2**15))
