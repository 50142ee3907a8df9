"""Draws a model and its inputs from a seed."""

import numpy as np
from onnx import defs

from tests.differential.case import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, STORED, Case
from tests.differential.generate import (  # noqa: F401  Each registers its operators
    control_flow,
    data,
    layers,
    movement,
    pointwise,
    quantised,
    reductions,
    sampling,
    sequence_models,
)
from tests.differential.generate.draft import OPERATORS, Draft, Misfit
from tests.differential.generate.patterns import PATTERNS

NEWEST = defs.onnx_opset_version()
STYLES = (data.ORDINARY, data.EXACT, data.EXTREME, data.EXTREME)
COMMON_TYPES = (FLOAT32,) * 6 + (FLOAT16, FLOAT16, BFLOAT16, FLOAT64)
# The operators of graphs. Those that fuse most are there most often.
LINKS = (
    "Add Sub Mul Div " * 5
    + """Abs Cast Concat MatMul Neg Pad ReduceMax ReduceSum Relu Reshape Slice Transpose Where """
    * 2
    + """And ArgMax AveragePool Ceil Clip Conv CumSum Equal Erf Exp Expand Flatten Floor Gather
    GatherElements Gelu Gemm GlobalAveragePool Greater IsNaN LayerNormalization LeakyRelu Less Log
    LogSoftmax Max MaxPool Min Mod Not Pow QuantizeLinear Reciprocal ReduceL2 ReduceMean ReduceMin
    Round Shape Sigmoid Sign Softmax Split Sqrt Squeeze Sum Tanh Tile TopK Trilu Unsqueeze"""
).split()
# Operators with many attributes get more seeds.
INTRICATE = "Attention AveragePool Cast Conv ConvTranspose MaxPool Pad QuantizeLinear Resize Slice"
SUBJECTS = (
    sorted(OPERATORS) + INTRICATE.split() * 3,
    [it.__name__ for it in PATTERNS] + ["attention", "folded_scales"] * 2,
    ["graph"],
)


def graph(g: Draft) -> None:
    """Random operators, each reading earlier results, so that many are shared."""
    for _ in range(g.between(2, 12)):
        operator = g.pick(LINKS)
        try:
            OPERATORS[operator](g, operator)
        except Misfit:
            continue


def attempt(random: np.random.Generator, subject: str) -> Case:
    g = Draft(random, NEWEST, STYLES[random.integers(len(STYLES))])
    if subject in OPERATORS:
        g.opset = g.between(g.pick([7, 13, 18]), NEWEST)
        g.opset = 21 if "." in subject else g.opset
        OPERATORS[subject](g, subject)
    elif subject == "graph":
        g.opset, g.favourite = g.between(13, 24), g.pick(COMMON_TYPES * 2 + STORED[:-1])
        graph(g)
    else:
        g.opset, g.favourite = g.between(13, 24), g.pick(COMMON_TYPES)
        next(it for it in PATTERNS if it.__name__ == subject)(g)
    return g.finish(subject.rpartition(".")[2])


def generate(seed: int, subject: str | None = None) -> Case:
    """A single operator, a pattern or a graph, unless `subject` names the one that is wanted."""
    random = np.random.default_rng(seed)
    subjects = SUBJECTS[random.choice(3, p=[0.45, 0.3, 0.25])]
    drawn = subjects[random.integers(len(subjects))]
    for _ in range(1000):
        try:
            with np.errstate(all="ignore"):
                return attempt(random, subject or drawn)
        except Misfit as error:
            reason = error
    raise Misfit(f"no valid model of {subject or drawn}: {reason}")
