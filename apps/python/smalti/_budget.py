"""Writing saved engines and quantised models, and letting a budget for the error shape them."""

import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from smalti import _native
from smalti._arguments import Precision, Ranges, Shapes, check_precision, ranges_of
from smalti._errors import InvalidInput, Unsupported
from smalti._generation import GeneratorSizes
from smalti._logging import shows_progress

_Path = str | os.PathLike[str]
_Feeds = Iterable[Mapping[str, Any]]


class Mix(NamedTuple):
    """One mix of precisions, as it was measured."""

    summary: str
    error: float  # The worst output's, on the samples set aside
    bound: float  # With a margin for other inputs. The mix is within the budget if this is.
    seconds: float  # Of a run on the largest sample; zero if it was not timed
    failure: str  # Why it could not be made or run, if so


class OutputError(NamedTuple):
    name: str
    relative_error: float
    cosine: float  # The lowest of any sample


class Node(NamedTuple):
    node: str
    precision: str
    sensitivity: float  # The error if only this node had the report's `sensitivity_to`


@dataclass(frozen=True)
class BudgetReport:
    device: str
    samples_searched: int
    samples_set_aside: int
    chosen: Mix
    errors: list[OutputError]  # On the samples set aside
    nodes: list[Node]  # The most sensitive first
    sensitivity_to: str
    tried: list[Mix]


class Request:
    """What both functions take, in the types that the native module reads."""

    def __init__(
        self,
        paths: tuple[_Path, _Path],
        max_error: float | None,
        feeds: tuple[_Feeds, _Feeds],
        device: str,
        threads: int,
        shapes: Shapes | None,
        wide: Iterable[str],
        precision: Precision | None = None,
    ) -> None:
        check_precision(precision)
        self.model, self.output = map(Path, paths)
        self.max_error = None if max_error is None else float(max_error)
        self.samples, self.check = map(_listed, feeds)
        self.device = str(device)
        self.threads = operator.index(threads)
        self.shapes: Ranges = ranges_of(shapes)
        self.wide = [wide] if isinstance(wide, str) else list(map(str, wide))
        self.precision = precision or ""
        self.shows_progress = shows_progress()


def _listed(feeds: _Feeds) -> list[dict[str, Any]]:
    listed = []
    for feed in feeds:
        if not isinstance(feed, Mapping):
            raise TypeError(f"a sample is a dict of inputs by name, not a {type(feed).__name__}")
        listed.append(dict(feed))
    return listed


def _report(fields: dict[str, Any]) -> BudgetReport:
    fields["chosen"] = Mix(*fields["chosen"])
    for name, kind in (("errors", OutputError), ("nodes", Node), ("tried", Mix)):
        fields[name] = [kind(*parts) for parts in fields[name]]
    return BudgetReport(**fields)


def build_engine(
    model: _Path,
    engine: _Path,
    *,
    max_error: float | None = None,
    samples: _Feeds = (),
    check: _Feeds = (),
    device: str = "auto",
    target: str = "native",
    precision: Precision | None = None,
    threads: int = 0,
    shapes: Shapes | None = None,
    state: Mapping[str, str] | None = None,
    pin: Mapping[str, Any] | None = None,
    generator: GeneratorSizes | None = None,
    wide: Iterable[str] = (),
    compact: bool = False,
) -> BudgetReport | None:
    """Saves an engine, with code for all sizes within `shapes` and for what `samples` need.

    samples: typical inputs, each as `InferenceSession.run` takes them, with any states too.
    state: as `InferenceSession` takes it. The engine keeps it.
    pin: values for inputs, which become constants and leave the engine and the samples.
    generator: saves the code of a `Generator` with these sizes; `{}` takes the defaults.
    max_error: takes the fastest mix of precisions at which no output differs from the float32
        model's by more, in relative L2, and returns a report. If that cannot be met, this raises
        Unsupported and writes nothing.
    check: other inputs, which only judge that mix. Without them, half the samples do.
    wide: the nodes that stay float32; `*` and `?` are wildcards.

    The rest are as the flags of `smalti build`.
    """
    request = Request(
        (model, engine), max_error, (samples, check), device, threads, shapes, wide, precision
    )
    if max_error is None and request.check:
        raise InvalidInput("check needs max_error")
    for name, given in ("precision", precision), ("generator", generator):
        if max_error is not None and given is not None:
            raise Unsupported(f"max_error cannot go with {name}")
    known = GeneratorSizes.__annotations__
    if unknown := [name for name in generator or () if name not in known]:
        raise InvalidInput(f"a generator has no size {unknown[0]!r}; it has {', '.join(known)}")
    fields = _native.build_engine(
        request, target, compact, dict(state or {}), dict(pin or {}), generator
    )
    return _report(fields) if fields else None


def quantize_model(
    model: _Path,
    output: _Path,
    to: Literal["int8", "fp8", "int4"],
    *,
    max_error: float,
    samples: _Feeds,
    check: _Feeds = (),
    device: str = "auto",
    precision: Precision | None = None,
    threads: int = 0,
    shapes: Shapes | None = None,
    wide: Iterable[str] = (),
) -> BudgetReport:
    """Writes an ONNX model with as much quantised as `max_error` allows.

    precision: what the new model will run with. The rest are as in `build_engine`.
    """
    if to not in ("int8", "fp8", "int4"):
        raise InvalidInput(f"type {to!r}: give int8, fp8 or int4")
    request = Request(
        (model, output),
        float(max_error),
        (samples, check),
        device,
        threads,
        shapes,
        wide,
        precision,
    )
    return _report(_native.quantize_model(request, to))
