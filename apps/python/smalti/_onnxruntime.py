"""The descriptions and the enumerations that programs written for ONNX Runtime use."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass


class NodeArg:
    """An input or an output."""

    def __init__(self, name: str, type: str, shape: Sequence[int | str | None]) -> None:
        self.name = name
        self.type = type
        self._shape = tuple(shape)

    @property
    def shape(self) -> list[int | str | None]:
        """A free dimension is its name, or None if it has none. The list is the caller's."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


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


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def disable_telemetry_events() -> None:
    """Smalti has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Smalti needs no library but the GPU's driver."""


def type_of(element: str, sequence: bool = False, optional: bool = False) -> str:
    """As ONNX spells it: "seq(tensor(float))"."""
    spelling = f"tensor({ {'float32': 'float', 'float64': 'double'}.get(element, element) })"
    if sequence:
        spelling = f"seq({spelling})"
    return f"optional({spelling})" if optional else spelling


def describe(
    name: str, element: str, shape: Sequence[int | str], sequence: bool, optional: bool
) -> NodeArg:
    # The library calls a dimension that has no name after its place: "x[0]".
    sizes = [None if isinstance(size, str) and size.endswith("]") else size for size in shape]
    return NodeArg(name, type_of(element, sequence, optional), sizes)
