"""Smalti runs ONNX models on kernels that it generates, behind ONNX Runtime's interface.

import smalti as ort

session = ort.InferenceSession("model.onnx")
(scores,) = session.run(None, {"pixels": pixels})
"""

from smalti import _native
from smalti._errors import Error, InvalidInput, Unsupported
from smalti._native import load_plugin
from smalti._onnxruntime import (
    ExecutionMode,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from smalti._session import InferenceSession

__version__ = _native.version
__all__ = [
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidInput",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "Unsupported",
    "devices",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "load_plugin",
    "set_default_logger_severity",
]


def devices() -> dict[str, str]:
    """What each device that can be used is, by its name: "cpu", and then the drivers'."""
    return {name: text for name, text, _, obstacle in _native.devices() if not obstacle}
