from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

import smalti

ROOT = Path(__file__).parents[3]
DEMO = ROOT / "models/demo/shapes.onnx"
ADD = "(float[n,3] a, float[n,3] b) => (float[n,3] sum, float[n,3] less) {\
    sum = Add(a, b)  less = Sub(a, b) }"
A = np.arange(6, dtype=np.float32).reshape(2, 3)


def serialised(text: str) -> bytes:
    header = '<ir_version: 9, opset_import: ["" : 20]> model '
    return onnx.parser.parse_model(header + text).SerializeToString()


def session_of(text: str, **options: Any) -> smalti.InferenceSession:  # noqa: ANN401
    return smalti.InferenceSession(serialised(text), **{"device": "cpu"} | options)
