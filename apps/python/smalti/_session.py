import copy
import functools
import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from numpy.typing import NDArray

from smalti import _native
from smalti._arguments import Precision, Ranges, Shapes, check_precision, ranges_of
from smalti._binding import IOBinding
from smalti._errors import Error, InvalidInput
from smalti._foreign_options import check_run_options, own_session_options
from smalti._logging import shows_progress
from smalti._onnxruntime import ModelMetadata, NodeArg, describe
from smalti._options import RunOptions, SessionOptions
from smalti._providers import Provider, Request, load_on_first, provider_of, requests_of
from smalti._values import OrtValue, open_device

_UserData = TypeVar("_UserData")
_UNLIMITED = 2**63 - 1


@functools.cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="smalti")


os.register_at_fork(after_in_child=_background.cache_clear)  # A child has none of its threads


def _pinned(model: _native.Model, sizes: Mapping[str, int]) -> Ranges:
    """Limits for the inputs that have a dimension named in `sizes`."""

    def range_of(size: int | str) -> tuple[int, int]:
        size = sizes.get(size, size) if isinstance(size, str) else size
        return (1, _UNLIMITED) if isinstance(size, str) else (size, size)

    return {
        name: list(map(range_of, shape))
        for name, _, shape, _, _ in model.inputs()
        if any(size in sizes for size in shape)
    }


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
        precision: Precision | None = None,
        threads: int | None = None,
        shapes: Shapes | None = None,
        state: Mapping[str, str] | None = None,
        tune: bool = False,
        compile_in_background: bool = False,
        disabled_optimizers: Iterable[str] | None = None,
        enable_fallback: bool = True,
        read_config_from_model: bool = False,
    ) -> None:
        """Loads an .onnx, .onnxtxt or .smalti file, or the bytes of an .onnx file.

        The first four parameters are ONNX Runtime's, and the rest take precedence.

        device: "cpu", "cuda:1" and so on. With no providers either, it is "auto".
        precision: what float32 operands of matmuls may round to; by default "fp32", or what a
            saved engine was built with.
        threads: on the CPU; by default one for each core.
        shapes: by input, each dimension's size, or its least and greatest.
        state: by input, the output from which it takes its value in the next run. A `*` in both
            names stands for the same text. The two leave the session's inputs and outputs.
        tune: whether to time each kernel's schedules, and keep the fastest.
        compile_in_background: whether a run at a new size takes code for larger sizes while its
            own is compiled on another thread. Rounding may then differ between runs.
        disabled_optimizers, enable_fallback, read_config_from_model: ONNX Runtime's. They change
            no result, and have no effect.
        """
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        check_precision(precision)
        self._given_options = sess_options or SessionOptions()
        options = self._options = own_session_options(self._given_options)
        options._check()
        # Libraries read this, by ONNX Runtime's name.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        # For set_providers, which may come after a change of folder.
        self._source = (
            path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        )
        self._precision = precision
        self._threads = options.intra_op_num_threads if threads is None else threads
        self._ranges = ranges_of(shapes)
        self._state = dict(state or {})
        self._tune = tune
        self._in_background = bool(compile_in_background)
        self._load(device, providers, provider_options)

    def _load(
        self,
        device: str | None,
        providers: Sequence[Provider] | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        options = self._options
        self._check_cancellation()
        requests = requests_of(providers or options._providers, provider_options, options._entries)
        request: Request | None
        if device is None and requests:
            model, request = load_on_first(requests, self._compile)
        else:
            device = "auto" if device is None else device
            request = next((it for it in requests if it.kind and device.startswith(it.kind)), None)
            if request:
                request.check()
            model = self._compile(device, request)
        self._check_cancellation()
        # Inputs may be on a stream's GPU even if the model is not.
        self._streams = [
            (_native.Device(model) if it is request else open_device(it.device), it.stream)
            for it in requests
            if it.stream and (it is request or it.is_present)
        ]
        self._model = model
        self._request = request
        self._runner = _native.Runner(model)
        self._inputs = [describe(*port) for port in model.inputs()]
        self._outputs = [describe(*port) for port in model.outputs()]

    def _check_cancellation(self) -> None:
        if self._options._load_cancelled:
            raise Error("the session's options say to cancel loading")

    def _compile(self, device: str, request: Request | None) -> _native.Model:
        precision = self._precision or (request.precision if request else "")
        overrides = self._options._overrides()
        progress = shows_progress(self._options.log_severity_level)

        def load(ranges: Ranges) -> _native.Model:
            settings = precision, self._threads, ranges, self._state, self._tune
            return _native.Model.load(
                self._source, device, *settings, self._in_background, progress, overrides
            )

        model = load(self._ranges)
        # A model with free dimensions has no code yet.
        pinned = _pinned(model, self._options._sizes)
        return load(pinned | self._ranges) if pinned.keys() - self._ranges.keys() else model

    def _prepare(self, options: RunOptions | None = None) -> None:
        """Comes before anything reads a call's tensors."""
        if options is not None:
            check_run_options(options)
            if options.terminate:
                raise Error("the run's options say to terminate")
        for device, stream in self._streams:
            device.wait_for_stream(stream)

    @property
    def device(self) -> str:
        return self._model.device()

    def device_failure(self) -> str:
        """Why the GPU can run nothing more in this process; empty while it can."""
        return self._model.device_failure()

    def await_compilation(self) -> None:
        """Waits, without the GIL, for what `compile_in_background` has been asked for so far."""
        self._model.await_compilation()

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None are: an initializer is compiled in."""
        return []

    def get_session_options(self) -> SessionOptions:
        return self._given_options

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(*self._model.metadata())

    def get_providers(self) -> list[str]:
        return [provider_of(self.device)]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        ordinal = self.device.partition(":")[2]
        settings = self._request.settings if self._request else {}
        return {provider_of(self.device): settings | ({"device_id": ordinal} if ordinal else {})}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Loads the model again, with new states. If that fails, the session is as it was."""
        self._load(None, providers, provider_options)

    def disable_fallback(self) -> None:
        """Has no effect: a run never moves to another device."""

    def enable_fallback(self) -> None:
        """Has no effect."""

    def end_profiling(self) -> str:
        """The name of no file, as ONNX Runtime gives when it has written no profile."""
        return ""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays.

        An input is a NumPy array, nested lists, an OrtValue, or any tensor with `__dlpack__`, on
        the host or the model's GPU. A sequence is a list of arrays, and an empty optional is None.
        """
        if run_options is not None or self._streams:
            self._prepare(run_options)
        feed = input_feed if type(input_feed) is dict else dict(input_feed)
        return self._runner.run(output_names, feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], _UserData, str], object],
        user_data: _UserData,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs it, and calls back with the outputs, or else an error's message."""

        def work(feed: dict[str, Any]) -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            try:
                callback(outputs, user_data, message)
            except Exception:
                traceback.print_exc()  # Nobody waits for it

        _background().submit(work, dict(input_feed))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`. The outputs are on the host."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        self._prepare(run_options)
        iobinding._run(self._runner, self.device, run_options)

    def run_dlpack(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """As `run`, but the outputs stay on the model's device, for any `from_dlpack`."""
        names = output_names or [port.name for port in self._outputs]
        places = dict.fromkeys(names, True)
        self._prepare(run_options)
        buffers = self._runner.run_placed(places, dict(input_feed), run_options)
        made = dict(zip(places, buffers, strict=True))
        return [made[name].dlpack() for name in names]

    def run_into(
        self,
        outputs: Mapping[str, Any],
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> None:
        """Writes those outputs into the caller's arrays, on the host or the model's GPU."""
        for name, array in outputs.items():
            if array is None or array is True:
                raise InvalidInput(f'"{name}" is {array}, where an array is needed')
        self._prepare(run_options)
        self._runner.run_placed(dict(outputs), dict(input_feed), run_options)

    def get_states(self) -> list[NodeArg]:
        return [describe(*port) for port in self._model.states()]

    def reset_states(self) -> None:
        """Makes every state zeros, and every cache empty, as they are at first."""
        self._runner.reset_states()

    def read_state(self, name: str) -> NDArray[Any]:
        return self._runner.read_state(name)

    def write_state(self, name: str, value: object) -> None:
        self._prepare()
        self._runner.write_state(name, value)

    def with_new_states(self) -> Self:
        """Another session that shares this one's code and weights, with states of its own."""
        other = copy.copy(self)
        other._runner = _native.Runner(self._model)
        return other
