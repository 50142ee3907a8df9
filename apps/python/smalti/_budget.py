"""Letting a budget for the error choose each node's precision."""

import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from smalti import _native
from smalti._arguments import Precision, Ranges, Shapes, check_precision, ranges_of
from smalti._errors import InvalidInput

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
        max_error: float,
        feeds: tuple[_Feeds, _Feeds],
        device: str,
        threads: int,
        shapes: Shapes | None,
        wide: Iterable[str],
        precision: Precision | None = None,
    ) -> None:
        check_precision(precision)
        self.model, self.output = map(Path, paths)
        self.max_error = float(max_error)
        self.samples, self.check = map(_listed, feeds)
        self.device = str(device)
        self.threads = operator.index(threads)
        self.shapes: Ranges = ranges_of(shapes)
        self.wide = [wide] if isinstance(wide, str) else list(map(str, wide))
        self.precision = precision or ""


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
    max_error: float,
    samples: _Feeds,
    check: _Feeds = (),
    device: str = "auto",
    target: str = "native",
    threads: int = 0,
    shapes: Shapes | None = None,
    wide: Iterable[str] = (),
    compact: bool = False,
) -> BudgetReport:
    """Saves an engine with the fastest mix of precisions that is within `max_error`.

    max_error: the most that any output may differ from the float32 model's, in relative L2.
    samples: typical inputs, each as `InferenceSession.run` takes them.
    check: other inputs, which only judge the result. Without them, half the samples do.
    wide: the nodes that stay float32; `*` and `?` are wildcards.

    The rest are as the flags of `smalti build`. If the budget cannot be met, this raises
    Unsupported and writes nothing.
    """
    request = Request((model, engine), max_error, (samples, check), device, threads, shapes, wide)
    return _report(_native.build_engine(request, target, compact))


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
        (model, output), max_error, (samples, check), device, threads, shapes, wide, precision
    )
    return _report(_native.quantize_model(request, to))
