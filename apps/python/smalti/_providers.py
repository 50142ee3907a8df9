"""ONNX Runtime's execution providers, as names for devices, and their options."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from smalti import _native
from smalti._errors import InvalidInput, Unsupported
from smalti._values import open_device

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
# Options that let a float32 model compute in less. The first that is set counts.
_PRECISIONS = {
    "trt_fp16_enable": "fp16",
    "migraphx_fp16_enable": "fp16",
    "trt_bf16_enable": "bf16",
    "migraphx_bf16_enable": "bf16",
    "use_tf32": "tf32",
}
# Options that quantise a model as it loads, or bring other weights or operators. The rest steer
# libraries, caches and allocators that Smalti does not have.
_REFUSED = (
    "migraphx_fp8_enable",
    "migraphx_int8_enable",
    "trt_external_data_bytestream",
    "trt_extra_plugin_lib_paths",
    "trt_int8_calibration_table_name",
    "trt_onnx_bytestream",
)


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


@dataclass(frozen=True)
class Request:
    """A provider and its options, which are text, as in ONNX Runtime."""

    name: str
    settings: dict[str, str]

    @property
    def kind(self) -> str | None:
        return _KINDS.get(self.name)

    @property
    def device(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.settings.get('device_id', 0)}"

    @property
    def is_present(self) -> bool:
        """It opens the device to find out."""
        try:
            return self.kind is not None and bool(open_device(self.device))
        except (InvalidInput, Unsupported):
            return False

    @property
    def precision(self) -> str:
        otherwise = "fp32" if "use_tf32" in self.settings else ""
        return next((name for key, name in _PRECISIONS.items() if self._is_set(key)), otherwise)

    @property
    def stream(self) -> int:
        """The address of the caller's stream, or 0."""
        text = self.settings.get("user_compute_stream", "0")
        if not text.isdecimal() or int(text) >= 2**64:
            raise InvalidInput(f"user_compute_stream is {text!r}, where an address is needed")
        return 0 if self.kind == "cpu" else int(text)

    def check(self) -> None:
        for key in filter(self._is_set, _REFUSED):
            if self.is_present:
                raise Unsupported(f"{self.name}: the option {key} is not supported")

    def _is_set(self, key: str) -> bool:
        return self.settings.get(key, "").lower() not in ("", "0", "false")


def _request(name: str, settings: Mapping[str, Any], entries: Mapping[str, str]) -> Request:
    """A session's config entries may hold a provider's options too, as "ep.cuda.device_id"."""
    prefixes = f"ep.{name.lower()}.", f"ep.{name.lower().removesuffix('executionprovider')}."
    inherited = {
        key.split(".", 2)[2]: value for key, value in entries.items() if key.startswith(prefixes)
    }
    return Request(name, inherited | {key: str(value) for key, value in settings.items()})


def requests_of(
    providers: Sequence[Provider],
    options: Sequence[Mapping[str, Any]] | None,
    entries: Mapping[str, str],
) -> list[Request]:
    if isinstance(providers, str):
        raise InvalidInput(f"providers is a list, such as [{providers!r}]")
    options = options if any(options or ()) else None
    if options and len(options) != len(providers):
        raise InvalidInput(f"{len(options)} provider_options are given for {len(providers)}")
    requests = []
    for provider, apart in zip(providers, options or [{}] * len(providers), strict=True):
        name, own = (provider, {}) if isinstance(provider, str) else provider
        requests.append(_request(name, {**(own or {}), **(apart or {})}, entries))
    return requests


def load_on_first(
    requests: Sequence[Request], load: Callable[[str, Request], _native.Model]
) -> tuple[_native.Model, Request]:
    """Loads on the first provider that is there and supports the model, and warns of the rest."""
    refusals: list[str] = []
    for request in requests:
        if request.kind is None:
            refusals.append(f"{request.name}: Smalti has no such provider")
            continue
        request.check()
        try:
            model = load(request.device, request)
        except (InvalidInput, Unsupported) as error:
            if isinstance(error, InvalidInput) and request.is_present:
                raise  # The fault is the model's, and not a GPU's that does not exist
            refusals.append(f"{request.name}: {error}")
            continue
        for refusal in refusals:
            # Above this are InferenceSession's _load, and the method that the user called.
            warnings.warn(f"{refusal}; using {request.name}", stacklevel=4)
        return model, request
    raise Unsupported("; ".join(refusals))
