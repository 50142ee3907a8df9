"""IOBinding: a run's inputs, and the places of its outputs, given ahead of it."""

from collections.abc import Sequence
from typing import Any

from smalti import _native
from smalti._errors import InvalidInput
from smalti._values import ElementType, OrtValue, device_of


class IOBinding:
    """For `InferenceSession.run_with_iobinding`. It refers to what it is given, without a copy."""

    def __init__(self, session: object) -> None:
        """Any session may run it."""
        self._inputs: dict[str, object] = {}
        # A tensor to write, or the device on which each run makes a new one.
        self._outputs: dict[str, OrtValue | str] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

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
        self._inputs[name] = OrtValue._at(device, element_type, shape, buffer_ptr)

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
        """Has nothing to do: a run waits for the work on the GPU's default stream."""

    def synchronize_outputs(self) -> None:
        """Has nothing to do: a run returns when its outputs are written."""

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

    def _run(self, runner: _native.Runner, device: str) -> None:
        if not self._outputs:
            raise InvalidInput("the binding has no output")
        places = {name: _place_of(target, device) for name, target in self._outputs.items()}
        if all(place is None for place in places.values()):
            made = runner.run(list(places), self._inputs)  # This also takes and gives sequences
        else:
            made = runner.run_placed(places, self._inputs)
        self._results = list(map(_deliver, made, self._outputs.values()))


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
