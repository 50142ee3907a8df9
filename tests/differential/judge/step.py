"""One node as a rule sees it, and the table of rules."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx

from tests.differential.case import attributes_of
from tests.differential.judge import bounds, witnesses
from tests.differential.judge.bounds import Bounds

RULES: dict[str, Callable] = {}


def rule(names: str) -> Callable:
    """Registers a function from a Step and its inputs to the bounds of its outputs."""

    def register(function: Callable) -> Callable:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Undecided(Exception):
    """Nothing can be said of this node's outputs, not even their shapes."""


@dataclass
class Step:
    node: onnx.NodeProto
    opset: int
    values: dict[str, Bounds]
    makers: dict[str, onnx.NodeProto]
    types: list[np.dtype]  # Of the outputs
    as_written: bool  # Whether arithmetic on exact values must be rounded just as the model says
    terms: int  # Of the product that this node computes, or that it could be folded into

    def __post_init__(self) -> None:
        self.operator, self.dtype = self.node.op_type, self.types[0]
        self.attributes = attributes_of(self.node)

    def get(self, name: str, default=None):
        """An attribute. Floats are float32, also where the standard gives the default."""
        value = self.attributes.get(name, default)
        return float(np.float32(value)) if isinstance(value, float) else value

    def evaluate(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        """The node's outputs by the standard."""
        try:
            return witnesses.evaluate(self.node, self.opset, arrays)
        except witnesses.Declined as error:
            raise Undecided(f"{self.operator}: {error}") from error

    def as_bias(self, x: Bounds) -> Bounds:
        """A product's sum may start from its bias, and is then rounded at that size each time."""
        slack = (self.terms + 4) * bounds.unit(bounds.working_type(x.dtype)) * x.magnitude
        return bounds.loosen(bounds.widen(x, slack), 2)

    def settle(self, result: Bounds, *operands: Bounds, roundings: float = 2) -> Bounds:
        """Rounds the result of a step that IEEE 754 defines."""
        if self.as_written and all(it.exact for it in operands) and result.known.all():
            return replace(result.map(lambda it: bounds.rounded(it, result.dtype)), exact=True)
        return bounds.loosen(result, roundings)
