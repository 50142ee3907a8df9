"""The parameters that sessions share with the functions that write models."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from smalti._errors import InvalidInput

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
Shapes = Mapping[str, Sequence[int | tuple[int, int]]]
Ranges = dict[str, list[tuple[int, int]]]


def check_precision(precision: Precision | None) -> None:
    if precision not in (None, *get_args(Precision)):
        raise InvalidInput(f"precision {precision!r}: give fp32, tf32, fp16 or bf16")


def ranges_of(shapes: Shapes | None) -> Ranges:
    return {
        name: [size if isinstance(size, tuple) else (size, size) for size in shape]
        for name, shape in (shapes or {}).items()
    }
