"""Smalti as an ONNX backend, for `onnx.backend.test.BackendTest`. It needs the onnx package."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from smalti import InferenceSession, InvalidInput, NodeArg, devices
from smalti._arrays import dtype_of


def _as_carrier(value: object, port: NodeArg) -> object:
    """Smalti's ports carry ONNX's 4-bit and 8-bit formats in a wider type."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if not value.dtype.type.__module__.startswith("ml_dtypes"):
        return value
    element = port.type.removeprefix("tensor(").removesuffix(")")
    return value.astype(dtype_of({"float": "float32"}.get(element, element)))


def _as_declared(value: object, declared: onnx.ValueInfoProto) -> object:
    code = declared.type.tensor_type.elem_type
    if not isinstance(value, np.ndarray) or not code:
        return value
    return value.astype(onnx.helper.tensor_dtype_to_np_dtype(code), copy=False)


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession, outputs: Sequence[onnx.ValueInfoProto]) -> None:
        self.session = session
        self._outputs = list(outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:  # noqa: ANN401
        """`inputs` is a mapping by name, a list in order, or the only input."""
        ports = self.session.get_inputs()
        if isinstance(inputs, Mapping):
            feed = dict(inputs)
        else:
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(values) != len(ports):
                raise InvalidInput(f"the model has {len(ports)} inputs, not {len(values)}")
            feed = {port.name: value for port, value in zip(ports, values, strict=True)}
        feed |= {
            port.name: _as_carrier(feed[port.name], port) for port in ports if port.name in feed
        }
        results = self.session.run(None, feed)
        named: Callable[..., tuple[Any, ...]] = base.namedtupledict(
            "Outputs", [output.name for output in self._outputs]
        )
        return named(*map(_as_declared, results, self._outputs))


class Backend(base.Backend):
    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        **kwargs: Any,  # noqa: ANN401
    ) -> BackendRep:
        """Of `kwargs`, those that InferenceSession has are passed on; a test runner adds others."""
        options = {key: kwargs[key] for key in ("precision", "threads", "shapes") if key in kwargs}
        session = InferenceSession(model.SerializeToString(), device=device.lower(), **options)
        return BackendRep(session, model.graph.output)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        names = devices()
        return device.lower() in names or f"{device.lower()}:0" in names


prepare = Backend.prepare
run_model = Backend.run_model
is_compatible = Backend.is_compatible
supports_device = Backend.supports_device
