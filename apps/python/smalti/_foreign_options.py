"""Reading ONNX Runtime's own SessionOptions and RunOptions.

What a program gives their methods, such as weights, cannot be read back. So those methods are
wrapped, to repeat each call on an object of ours as well. ONNX Runtime behaves as it did, and is
never imported or run from here.
"""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from smalti._errors import Unsupported
from smalti._options import RunOptions, SessionOptions

_NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"


@dataclasses.dataclass
class _Twin:
    options: Any
    refusal: str = ""  # Kept until Smalti is given the options: they may be for ONNX Runtime


_twins: weakref.WeakKeyDictionary[object, _Twin] = weakref.WeakKeyDictionary()


def _follow(theirs: type, name: str, then: Callable[..., None]) -> None:
    original = getattr(theirs, name)

    @functools.wraps(original)
    def method(self: object, *arguments: object, **keywords: object) -> object:
        result = original(self, *arguments, **keywords)
        then(self, *arguments, **keywords)
        return result

    setattr(theirs, name, method)


def _pair(ours: type, foreign: object) -> None:
    _twins[foreign] = _Twin(ours())


def _repeat(name: str, foreign: object, /, *arguments: object, **keywords: object) -> None:
    if (twin := _twins.get(foreign)) is None:
        return
    try:
        getattr(twin.options, name)(*arguments, **keywords)
    except Unsupported as error:
        twin.refusal = str(error)
    except Exception as error:  # A method of a later version, say
        twin.refusal = f"{name} is not supported: {error}"


def _watch(module: ModuleType) -> None:
    for ours in (SessionOptions, RunOptions):
        theirs = getattr(module, ours.__name__)
        _follow(theirs, "__init__", functools.partial(_pair, ours))
        for name in dir(theirs):
            if callable(getattr(theirs, name)) and not name.startswith(("_", "get_", "has_")):
                _follow(theirs, name, functools.partial(_repeat, name))


class _WatchingLoader(ExtensionFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _watch(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _NATIVE_MODULE else None
        if spec is None or not isinstance(spec.loader, ExtensionFileLoader):
            return None
        spec.loader = _WatchingLoader(name, spec.loader.path)
        return spec


def watch_onnxruntime() -> None:
    """Now if it has been imported, and otherwise when it is."""
    module = sys.modules.get(_NATIVE_MODULE)
    if module is not None and hasattr(module, "SessionOptions"):
        _watch(module)
    else:
        sys.meta_path.insert(0, _Finder())


def _twin_of(foreign: object, ours: type) -> Any:  # noqa: ANN401
    if ours.__name__ not in (base.__name__ for base in type(foreign).__mro__):
        raise TypeError(f"a {ours.__name__} is needed, not a {type(foreign).__name__}")
    if (twin := _twins.get(foreign)) is None:
        raise Unsupported(
            f"what was added to this {ours.__name__} of ONNX Runtime's cannot be read: "
            f"construct a new one after `import smalti`, or use smalti.{ours.__name__}"
        )
    if twin.refusal:
        raise Unsupported(twin.refusal)
    return twin.options


def own_session_options(given: object) -> SessionOptions:
    """`given` if it is ours, or else ours with the same settings."""
    if isinstance(given, SessionOptions):
        return given
    options: SessionOptions = _twin_of(given, SessionOptions)
    for field in dataclasses.fields(options):
        if hasattr(given, field.name):
            setattr(options, field.name, getattr(given, field.name))
    return options


def check_run_options(given: object) -> None:
    if not isinstance(given, RunOptions):
        _twin_of(given, RunOptions)
