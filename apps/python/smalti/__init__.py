"""Smalti runs ONNX models on kernels that it generates, behind ONNX Runtime's interface.

import smalti as ort

session = ort.InferenceSession("model.onnx")
(scores,) = session.run(None, {"pixels": pixels})
"""

from smalti import _native
from smalti._binding import IOBinding
from smalti._budget import BudgetReport, build_engine, quantize_model
from smalti._errors import Error, InvalidInput, Overloaded, PromptTooLong, Unsupported
from smalti._foreign_options import watch_onnxruntime as _watch_onnxruntime
from smalti._generation import Generator, GeneratorSizes, GeneratorStatistics, Sampling, TokenEvent
from smalti._logging import set_default_logger_severity, set_default_logger_verbosity
from smalti._native import load_plugin
from smalti._onnxruntime import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    disable_telemetry_events,
    preload_dlls,
)
from smalti._options import RunOptions, SessionOptions
from smalti._providers import get_all_providers, get_available_providers, get_device
from smalti._session import InferenceSession
from smalti._values import OrtValue

__version__ = _native.version
__all__ = [
    "BudgetReport",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Generator",
    "GeneratorSizes",
    "GeneratorStatistics",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidInput",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "Overloaded",
    "PromptTooLong",
    "RunOptions",
    "Sampling",
    "SessionOptions",
    "TokenEvent",
    "Unsupported",
    "build_engine",
    "devices",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "load_plugin",
    "preload_dlls",
    "quantize_model",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

_watch_onnxruntime()


def devices() -> dict[str, str]:
    """What each device that can be used is, by its name: "cpu", and then the drivers'."""
    return {name: text for name, text, _, obstacle in _native.devices() if not obstacle}
