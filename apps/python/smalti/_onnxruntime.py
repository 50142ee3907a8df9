"""The names that programs written for ONNX Runtime use beside InferenceSession."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from smalti import _native
from smalti._errors import Unsupported

Provider = str | tuple[str, Mapping[str, Any]]

# The first for each kind of device is the one that is reported.
_PROVIDERS = {
    "CPUExecutionProvider": "cpu",
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "ROCMExecutionProvider": "hip",
    "MIGraphXExecutionProvider": "hip",
    "OpenCLExecutionProvider": "opencl",
}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free dimension is given by its name."""

    name: str
    type: str
    shape: list[int | str]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """`intra_op_num_threads` is obeyed. The rest tune ONNX Runtime's own workings."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    log_severity_level: int = -1

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Has no effect."""


@dataclass
class RunOptions:
    """Has no effect."""

    log_severity_level: int = -1


def disable_telemetry_events() -> None:
    """Smalti has no telemetry."""


def set_default_logger_severity(level: int) -> None:
    """Smalti has no log."""


def provider_of(device: str) -> str:
    return next(name for name, kind in _PROVIDERS.items() if kind == device.partition(":")[0])


def get_available_providers() -> list[str]:
    """One for each kind of GPU that can be used, and then the CPU's."""
    gpus = [name for name, _, is_cpu, obstacle in _native.devices() if not is_cpu and not obstacle]
    return list(dict.fromkeys(map(provider_of, [*gpus, "cpu"])))


def get_device() -> str:
    return "GPU" if len(get_available_providers()) > 1 else "CPU"


def device_of(providers: Sequence[Provider], options: Sequence[Mapping[str, Any]]) -> str:
    """The device of the first provider that this machine has. It warns of each one before that."""
    for position, provider in enumerate(providers):
        if isinstance(provider, str):
            provider = (provider, options[position] if position < len(options) else {})
        name, settings = provider
        kind = _PROVIDERS.get(name)
        if kind == "cpu":
            return kind
        if kind is not None and provider_of(kind) in get_available_providers():
            return f"{kind}:{settings.get('device_id', 0)}"
        warnings.warn(f"{name} is not available", stacklevel=3)
    raise Unsupported(f"none of the providers is among {get_available_providers()}")


def describe(
    name: str, element: str, shape: list[int | str], sequence: bool, optional: bool
) -> NodeArg:
    spelling = f"tensor({ {'float32': 'float', 'float64': 'double'}.get(element, element) })"
    if sequence:
        spelling = f"seq({spelling})"
    if optional:
        spelling = f"optional({spelling})"
    return NodeArg(name, spelling, shape)
