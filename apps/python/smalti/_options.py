"""SessionOptions and RunOptions. What can change a result is obeyed, or refused by name."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smalti._errors import InvalidInput, Unsupported
from smalti._onnxruntime import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from smalti._values import OrtValue, element_of

# The entries of ONNX Runtime 1.30 that change a model's results or ports, each with the value that
# does not. Its others steer its optimiser, threads and memory.
_NEUTRAL_ENTRIES = {
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.gqa_value_layout": "BNSH",
    "session.load_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}
_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class Overrides:
    """smalti/overrides.h, as the native module reads it."""

    # Element type, shape and bytes
    initializers: dict[str, tuple[str, tuple[int, ...], NDArray[np.uint8]]]
    shared: set[str]
    files: dict[str, NDArray[np.uint8]]
    folder: Path | str
    sizes: dict[str, int]


def _parts_of(name: str, value: OrtValue) -> tuple[str, tuple[int, ...], NDArray[np.uint8]]:
    array = value.numpy()
    element = element_of(array.dtype)
    if element == "string":
        raise Unsupported(f'initializer "{name}" cannot be replaced by strings')
    dense = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
    return element, array.shape, dense.reshape(-1).view(np.uint8)


def _add_new(known: dict[str, Any], names: Sequence[str], values: Sequence[object]) -> None:
    if len(names) != len(values):
        raise InvalidInput(f"{len(values)} values are given for {len(names)} names")
    for name, value in zip(names, values, strict=True):
        if name in known:
            raise InvalidInput(f'"{name}" has already been added')
        known[name] = value


@dataclass
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidInput(f"the options have no entry {key!r}")
        return self._entries[key]


@dataclass
class SessionOptions(_Options):
    """Of the attributes, `intra_op_num_threads` is obeyed, and the rest change no result.

    A `log_severity_level` of 3 or more keeps progress off the terminal.
    A session warns if it is asked for a profile or an optimised model, since it writes neither.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _sizes: dict[str, int] = field(default_factory=dict)
    _denoted_sizes: dict[str, int] = field(default_factory=dict)
    _shared_weights: dict[str, OrtValue] = field(default_factory=dict)
    _external_weights: dict[str, OrtValue] = field(default_factory=dict)
    _files: dict[str, NDArray[np.uint8]] = field(default_factory=dict)
    _providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list)
    _load_cancelled: bool = False

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._denoted_sizes[denotation] = size

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replaces that initializer in each model that has it. Loading copies the value."""
        _add_new(self._shared_weights, [name], [value])

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue], /
    ) -> None:
        """The same for initializers that the model must have. Their files need not exist."""
        _add_new(self._external_weights, names, values)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        """Gives the contents of external data files, by the model's names for them."""
        try:
            pairs = zip(buffers, lengths, strict=True)
            files = [np.frombuffer(buffer, np.uint8, length) for buffer, length in pairs]
        except ValueError as error:
            raise InvalidInput(f"the buffers do not have the lengths {lengths}") from error
        _add_new(self._files, names, files)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        """For a session that is given no `providers`."""
        self._providers.append((name, dict(options)))

    def add_provider_for_devices(
        self, devices: Sequence[Any], options: Mapping[str, str], /
    ) -> None:
        """Takes the first of these OrtEpDevices, which come from ONNX Runtime."""
        self.add_provider(devices[0].ep_name, {**devices[0].ep_options, **options})

    def set_provider_selection_policy(self, policy: Any, /) -> None:  # noqa: ANN401
        """A policy that does not ask for the CPU leaves the choice to "auto"."""
        if policy.name in ("DEFAULT", "PREFER_CPU"):
            self.add_provider("CPUExecutionProvider", {})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_provider_selection_policy_delegate(self, delegate: object, /) -> None:
        raise Unsupported("set_provider_selection_policy_delegate is not supported: give providers")

    def register_custom_ops_library(self, path: str, /) -> None:
        raise Unsupported(
            f"register_custom_ops_library is not supported, so {path} cannot be used: "
            "see smalti.load_plugin"
        )

    def set_load_cancellation_flag(self, cancelled: bool, /) -> None:
        """While it is set, no session is made with these options."""
        self._load_cancelled = cancelled

    def _check(self) -> None:
        for key, neutral in _NEUTRAL_ENTRIES.items():
            value = self._entries.get(key) or neutral
            if value != neutral:
                raise Unsupported(f"the session config entry {key}={value} is not supported")
        writes_context = self._entries.get("ep.context_enable") == "1"
        if self.enable_profiling or self.optimized_model_filepath or writes_context:
            warnings.warn(
                "Smalti writes no profile and no optimised model: "
                "see `smalti bench --profile` and `smalti build`",
                stacklevel=3,
            )

    def _overrides(self) -> Overrides | None:
        weights = self._external_weights | self._shared_weights
        folder = self._entries.get(_FOLDER_ENTRY, "")
        if not (weights or self._files or folder or self._denoted_sizes):
            return None
        return Overrides(
            {name: _parts_of(name, value) for name, value in weights.items()},
            self._shared_weights.keys() - self._external_weights.keys(),
            dict(self._files),
            folder and Path(folder).absolute(),
            dict(self._denoted_sizes),
        )


@dataclass
class RunOptions(_Options):
    """Setting `terminate`, from any thread, stops the runs that have these options.

    The other attributes and the entries change no result.
    """

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object, /) -> None:
        raise Unsupported("add_active_adapter is not supported: merge the LoRA into the model")
