"""Seeded inputs for the zoo's networks, made from a graph's declared inputs."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]


def make_inputs(
    graph: onnx.GraphProto, batch: int, length: int = 128, *, padded: bool = False, seed: int = 0
) -> Tensors:
    """Returns `batch` distinct samples. `length` and `padded` concern token inputs alone."""
    random = np.random.default_rng([seed, batch, length])
    lengths = np.linspace(length, length // 4 + 1 if padded else length, batch).astype(np.int64)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    inputs: Tensors = {}
    for value in graph.input:
        match value.name:
            case "input_ids":
                inputs[value.name] = random.integers(1000, 30000, mask.shape) * mask
            case "attention_mask":
                inputs[value.name] = mask
            case "token_type_ids":
                inputs[value.name] = np.zeros_like(mask)
            case _:
                shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]]
                inputs[value.name] = np.stack([_signal(shape, random) for _ in range(batch)])
    return inputs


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
