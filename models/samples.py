"""Seeded inputs for the zoo's networks, made from a graph's declared inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]

# Sizes by the names of dimensions. An input's name maps to its whole shape, or to its value.
DataSet = Mapping[str, int | tuple[int, ...] | NDArray[Any]]

_WORDS = "for glass tiles in mosaic: print(1890 + kiln) if fused else return None"


def make_inputs(
    graph: onnx.GraphProto, batch: int, length: int = 128, *, padded: bool = False, seed: int = 0
) -> Tensors:
    """Returns `batch` distinct samples. `length` and `padded` concern token inputs alone."""
    return make_data_set(graph, {"batch": batch, "length": length}, padded=padded, seed=seed)


def make_data_set(
    graph: onnx.GraphProto, given: DataSet, *, padded: bool = True, seed: int = 0
) -> Tensors:
    """A value for each input that has no default, of the kind that its name suggests.

    If `padded`, a mask hides the ends of all sequences but the first.
    """
    random = np.random.default_rng(seed)
    defaults = {tensor.name for tensor in graph.initializer}
    inputs: Tensors = {}
    for value in graph.input:
        if value.name in defaults:
            continue
        declared = value.type.tensor_type
        array = given.get(value.name)
        if not isinstance(array, np.ndarray):
            shape = array or [dim.dim_value or given[dim.dim_param] for dim in declared.shape.dim]
            array = _make(value.name, np.array(shape).tolist(), padded, random)
        inputs[value.name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    return inputs


def _make(name: str, shape: list[int], padded: bool, random: np.random.Generator) -> NDArray[Any]:
    batch, *sample = shape
    match name:
        case "input_ids":
            return random.integers(1000, 30000, shape)
        case "attention_mask":
            (length,) = sample
            ends = np.linspace(length, length // 4 + 1 if padded else length, batch).astype(int)
            return np.arange(length) < ends[:, None]
        case "token_type_ids":
            return np.zeros(shape)
        case "bytes":
            rows = [list(_text(sample[0], random).encode()) for _ in range(batch)]
            return np.array(rows)
        case "x":
            return np.stack([_page(sample, random) for _ in range(batch)])
        case _ if len(sample) > 1 and not name.startswith(("past", "source")):
            return np.stack([_signal(sample, random) for _ in range(batch)])
    return random.standard_normal(shape)


def _text(length: int, random: np.random.Generator) -> str:
    return " ".join(random.choice(_WORDS.split(), length))[:length]


def _page(shape: list[int], random: np.random.Generator) -> NDArray[Any]:
    """Lines of print, from -1 to 1. In noise, a reader finds nothing to get wrong."""
    from PIL import Image, ImageDraw  # a benchmark machine may lack it

    _, height, width = shape
    page = Image.new("L", (width, height), 255)
    for top in range(4, height, 64):
        ImageDraw.Draw(page).text((4, top), _text(width // 16, random), font_size=30)
    return np.broadcast_to(np.asarray(page) / 127.5 - 1, shape)


def _signal(shape: list[int], random: np.random.Generator) -> NDArray[np.float32]:
    """Noise of unit power with detail at every scale, channels first.

    Pooling averages white noise away, so that all such images would give nearly the same answer.
    """
    channels, *extent = shape
    signal = np.zeros(shape)
    for cell in (1, 4, 16, 64, max(extent)):
        coarse = random.standard_normal([channels, *(size // cell + 1 for size in extent)])
        signal += coarse[np.ix_(np.arange(channels), *(np.arange(size) // cell for size in extent))]
    return np.asarray(signal / np.sqrt(np.mean(signal**2)), dtype=np.float32)
