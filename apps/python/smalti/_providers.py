"""ONNX Runtime's execution providers, as names for devices."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from smalti import _native
from smalti._errors import InvalidInput, Unsupported

Provider = str | tuple[str, Mapping[str, Any]]

# The first for each kind of device is the one that is reported.
_KINDS = {
    "CPUExecutionProvider": "cpu",
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "ROCMExecutionProvider": "hip",
    "MIGraphXExecutionProvider": "hip",
    "OpenCLExecutionProvider": "opencl",
}


def provider_of(device: str) -> str:
    return next(name for name, kind in _KINDS.items() if kind == device.partition(":")[0])


def _usable_gpus() -> list[str]:
    return [name for name, _, is_cpu, obstacle in _native.devices() if not is_cpu and not obstacle]


def get_all_providers() -> list[str]:
    """Those that Smalti knows, whether or not this machine has their devices."""
    return list(reversed(_KINDS))


def get_available_providers() -> list[str]:
    """One for each kind of GPU that can be used, and then the CPU's."""
    return list(dict.fromkeys(map(provider_of, [*_usable_gpus(), "cpu"])))


def get_device() -> str:
    return "GPU" if _usable_gpus() else "CPU"


def _with_settings(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        raise InvalidInput(f"providers is a list, such as [{providers!r}]")
    if options and len(options) != len(providers):
        raise InvalidInput(f"{len(options)} provider_options are given for {len(providers)}")
    return [
        (provider, options[i] if options else {}) if isinstance(provider, str) else provider
        for i, provider in enumerate(providers)
    ]


def _device_of(provider: str, settings: Mapping[str, Any]) -> str:
    kind = _KINDS.get(provider)
    if kind is None:
        raise Unsupported("Smalti has no such provider")
    if kind == "cpu":
        return kind
    device = f"{kind}:{settings.get('device_id', 0)}"
    if device not in _usable_gpus():
        raise Unsupported(f"this machine has no GPU {device} that can be used")
    return device


def load_on_first(
    providers: Sequence[Provider],
    options: Sequence[Mapping[str, Any]] | None,
    load: Callable[[str], _native.Model],
) -> _native.Model:
    """Loads on the first provider that is there and supports the model, and warns of the rest."""
    refusals: list[str] = []
    for name, settings in _with_settings(providers, options):
        try:
            model = load(_device_of(name, settings or {}))
        except Unsupported as error:
            refusals.append(f"{name}: {error}")
            continue
        for refusal in refusals:
            # Above this are InferenceSession's _load, and the method that the user called.
            warnings.warn(f"{refusal}; using {name}", stacklevel=4)
        return model
    raise Unsupported("; ".join(refusals))
