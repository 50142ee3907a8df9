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


def relative_l2(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """|actual - expected| / |expected|; infinite for a wrong shape or integer, and for NaN."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    if expected.dtype.kind != "f":
        return 0 if np.array_equal(actual, expected) else float("inf")
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(actual - wide) / np.linalg.norm(wide))
