import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from numpy.typing import NDArray

from smalti import _native
from smalti._errors import InvalidInput
from smalti._onnxruntime import (
    ModelMetadata,
    NodeArg,
    Provider,
    RunOptions,
    SessionOptions,
    describe,
    device_of,
    provider_of,
)


class InferenceSession:
    """A model compiled for a device. Any number of threads may run it; a run releases the GIL."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: str | None = None,
        precision: Literal["fp32", "tf32", "fp16", "bf16"] = "fp32",
        threads: int | None = None,
        shapes: Mapping[str, Sequence[int | tuple[int, int]]] | None = None,
        state: Mapping[str, str] | None = None,
        tune: bool = False,
    ) -> None:
        """Loads an .onnx, .onnxtxt or .smalti file, or the bytes of an .onnx file.

        The first four parameters are ONNX Runtime's, and the rest take precedence.

        device: "cpu", "cuda:1" and so on. With no providers either, it is "auto".
        precision: what float32 operands of products may round to.
        threads: on the CPU; by default one for each core.
        shapes: by input, each dimension's size, or its least and greatest.
        state: by input, the output from which it takes its value in the next run. A `*` in both
            names stands for the same text. The two leave the session's inputs and outputs.
        tune: whether to time each kernel's schedules, and keep the fastest.
        """
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        if precision not in _native.Precision.__members__:
            raise InvalidInput(f"precision {precision!r}: give fp32, tf32, fp16 or bf16")
        if device is None:
            device = device_of(providers, provider_options or []) if providers else "auto"
        if threads is None:
            threads = sess_options.intra_op_num_threads if sess_options else 0
        ranges = {
            name: [size if isinstance(size, tuple) else (size, size) for size in shape]
            for name, shape in (shapes or {}).items()
        }
        self._model = _native.Model.load(
            path_or_bytes,
            device,
            _native.Precision[precision],
            threads,
            ranges,
            dict(state or {}),
            tune,
        )
        self._runner = _native.Runner(self._model)
        self._inputs = [describe(*port) for port in self._model.inputs()]
        self._outputs = [describe(*port) for port in self._model.outputs()]

    @property
    def device(self) -> str:
        return self._model.device()

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(*self._model.metadata())

    def get_providers(self) -> list[str]:
        return [provider_of(self.device)]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays.

        An input is a NumPy array, nested lists, or any tensor with `__dlpack__`, on the host or the
        model's GPU. A sequence is a list of arrays, and an empty optional is None.
        """
        feed = input_feed if type(input_feed) is dict else dict(input_feed)
        return self._runner.run(output_names, feed)

    def run_dlpack(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Any]:
        """As `run`, but the outputs stay on the model's device, for any `from_dlpack`."""
        return self._runner.run_dlpack(output_names, dict(input_feed))

    def run_into(self, outputs: Mapping[str, Any], input_feed: Mapping[str, Any]) -> None:
        """Writes every output into the caller's array, on the host or the model's GPU."""
        self._runner.run_into(dict(outputs), dict(input_feed))

    def get_states(self) -> list[NodeArg]:
        return [describe(*port) for port in self._model.states()]

    def reset_states(self) -> None:
        """Makes every state zeros, and every cache empty, as they are at first."""
        self._runner.reset_states()

    def read_state(self, name: str) -> NDArray[Any]:
        return self._runner.read_state(name)

    def write_state(self, name: str, value: object) -> None:
        self._runner.write_state(name, value)

    def with_new_states(self) -> Self:
        """Another session that shares this one's code and weights, with states of its own."""
        other = copy.copy(self)
        other._runner = _native.Runner(self._model)
        return other
