"""ONNX Runtime's answers, and the measure by which others are compared with them."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from models.samples import Tensors


def open_session(model: Path | bytes, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run(session: onnxruntime.InferenceSession, inputs: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def greedy(
    session: onnxruntime.InferenceSession, prompt: list[int], count: int, head_size: int = 0
) -> list[int]:
    """The likeliest tokens to follow. The decoder gives its logits, and then its cache in order.

    `head_size` is needed if the model leaves that free.
    """
    ports = [port for port in session.get_inputs() if len(port.shape) == 4]
    cache = [
        np.zeros((1, port.shape[1], 0, head_size or port.shape[3]), np.float32) for port in ports
    ]
    text, new = list(prompt), prompt
    for _ in range(count):
        inputs = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, len(text)), np.int64),
            "position_ids": np.arange(len(text) - len(new), len(text))[None],
        } | {port.name: tensor for port, tensor in zip(ports, cache, strict=True)}
        logits, *cache = session.run(
            None, {it.name: inputs[it.name] for it in session.get_inputs()}
        )
        new = [int(logits[0, -1].argmax())]
        text += new
    return text[len(prompt) :]


def relative_l2(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """|actual - expected| / |expected|; infinite for a wrong shape or integer, and for NaN."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    if expected.dtype.kind != "f":
        return 0 if np.array_equal(actual, expected) else float("inf")
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wide) / np.linalg.norm(wide))
