"""IOBinding: a run's inputs, and the places of its outputs, given ahead of it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from smalti import _native
from smalti._errors import InvalidInput
from smalti._options import RunOptions
from smalti._values import ElementType, OrtValue, device_of, open_device

if TYPE_CHECKING:
    from smalti._session import InferenceSession

_LONGEST_SHAPE = 8


class IOBinding:
    """For `InferenceSession.run_with_iobinding`.

    It refers to what it is given, except where ONNX Runtime copies an input as it is bound.
    """

    def __init__(self, session: "InferenceSession") -> None:
        """Any session may run it."""
        self._session = session
        self._inputs: dict[str, object] = {}
        # A tensor to write, or the device on which each run makes a new one.
        self._outputs: dict[str, OrtValue | str] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The memory at `buffer_ptr` must hold that many elements, and outlive the runs."""
        device = device_of(device_type, device_id)
        self._bind_input(name, OrtValue._at(device, element_type, shape, buffer_ptr))

    def _bind_input(self, name: str, value: Any) -> None:  # noqa: ANN401
        request = self._session._request
        if request and request.kind != "cpu" and _goes_to_gpu(value):
            value = np.array(value if isinstance(value, np.ndarray) else value.numpy(), order="C")
        self._inputs[name] = value

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run makes a new tensor on that device."""
        device = device_of(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = device
        elif element_type is None or shape is None:
            raise InvalidInput(f'"{name}": a buffer_ptr needs an element_type and a shape')
        else:
            self._outputs[name] = OrtValue._at(device, element_type, shape, buffer_ptr)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Waits for every stream of the session's GPU, and of those that hold inputs."""
        self._synchronize(self._inputs.values())

    def synchronize_outputs(self) -> None:
        """The same for outputs. A run has already waited for its own work."""
        self._synchronize(self._outputs.values())

    def _synchronize(self, bound: Iterable[object]) -> None:
        _native.Device(self._session._model).synchronize()
        devices = {value._device for value in bound if isinstance(value, OrtValue)}
        for device in devices - {"cpu", self._session.device}:
            open_device(device).synchronize()

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were first bound."""
        if self._results is None:
            raise InvalidInput("the binding has no outputs before a run")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            value.__array__(copy=True) if value.is_tensor() else value._smalti_contents
            for value in self.get_outputs()
        ]

    def _run(self, runner: _native.Runner, device: str, options: RunOptions | None) -> None:
        if not self._outputs:
            raise InvalidInput("the binding has no output")
        places = {name: _place_of(target, device) for name, target in self._outputs.items()}
        if all(place is None for place in places.values()):
            made = runner.run(list(places), self._inputs, options)  # This also has sequences
        else:
            made = runner.run_placed(places, self._inputs, options)
        self._results = list(map(_deliver, made, self._outputs.values()))


def _goes_to_gpu(value: Any) -> bool:  # noqa: ANN401
    """Whether a GPU provider of ONNX Runtime's copies it: any host tensor but a list of sizes."""
    if hasattr(value, "device_name") and value.is_tensor() and value.device_name() == "cpu":
        value = value.numpy()  # From our OrtValue, or from ONNX Runtime's
    if not isinstance(value, np.ndarray):
        return False
    return value.dtype.kind != "i" or value.ndim > 1 or value.size > _LONGEST_SHAPE


def _place_of(target: OrtValue | str, device: str) -> OrtValue | bool | None:
    """For `Runner.run_placed`. An output for another GPU than the model's goes by the host."""
    if isinstance(target, OrtValue):
        return target if target._device in ("cpu", device) else None
    return True if target == device != "cpu" else None


def _deliver(made: Any, target: OrtValue | str) -> OrtValue:  # noqa: ANN401
    if isinstance(target, str):
        is_there = isinstance(made, _native.Buffer)
        return OrtValue(made) if is_there else OrtValue._copied_to(target, made)
    if made is not target:
        target.update_inplace(made)
    return target
