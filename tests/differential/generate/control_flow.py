"""Subgraphs and sequences. Their bodies work on small integers, so every step is exact."""

import numpy as np
from onnx import TensorProto, parser

from tests.differential.case import FLOAT32, FLOAT64, INT32, INT64, code_of
from tests.differential.generate.draft import Draft, Misfit, Value, draws


def small(g: Draft, shape: tuple, dtype: np.dtype | None = None) -> tuple[Value, str]:
    """A value that subgraphs may also read from outside, and its type as text."""
    if g.opset < 13:
        raise Misfit("the bodies are written for opset 13")
    dtype = g.pick([FLOAT32, FLOAT64, INT32, INT64]) if dtype is None else dtype
    g.operands.append(g.leaf(g.random.integers(-9, 10, shape), dtype, 0.1))
    name = TensorProto.DataType.Name(code_of(dtype)).lower()
    return g.operands[-1], name + (str(list(shape)) if shape else "")


def step(g: Draft) -> str:
    return g.pick(["Add", "Sub", "Max"])


@draws("If")
def branch(g: Draft, operator: str):
    shape = g.shape(g.between(0, 3))
    x, kind = small(g, shape)
    y, _ = small(g, shape, x.dtype)
    text = f"branch () => ({kind} chosen) {{ chosen = %s({x.name}, {y.name}) }}"
    first, second = (parser.parse_graph(text % it) for it in (step(g), "Mul"))
    condition = g.leaf(g.pick([g.chance(0.5), [g.chance(0.5)]]), constant=0.2)
    return g.node(operator, condition, then_branch=first, else_branch=second)


@draws("Loop")
def loop(g: Draft, operator: str):
    shape = g.shape(g.between(0, 2), empty=False)
    x, kind = small(g, shape)
    y, _ = small(g, shape, x.dtype)
    unit = g.pick(["", "[1]"])  # Exporters declare the counter in both ways
    body = parser.parse_graph(f"""
        body (int64{unit} trip, bool going, {kind} old)
            => (bool again, {kind} new, {kind} seen, int64{unit} count) {{
          again = Identity(going)
          new = {step(g)}(old, {y.name})
          seen = Neg(new)
          count = Identity(trip)
        }}""")
    return g.node(operator, g.leaf(g.between(1, 6)), g.leaf(True), x, outputs=3, body=body)


@draws("Scan")
def scan(g: Draft, operator: str):
    shape, axis = g.several(2, 1, 6), g.between(0, 1)
    x, _ = small(g, tuple(shape))
    start, kind = small(g, (shape[1 - axis],), x.dtype)
    body = parser.parse_graph(f"""
        body ({kind} old, {kind} item) => ({kind} new, {kind} seen) {{
          new = {step(g)}(old, item)
          seen = Neg(new)
        }}""")
    return g.node(
        operator,
        start,
        x,
        outputs=2,
        body=body,
        num_scan_inputs=1,
        scan_input_axes=[g.spell(axis, 2)],
        scan_input_directions=g.maybe([0], [1]),
        scan_output_axes=g.maybe([0], [1], [-1]),
        scan_output_directions=g.maybe([0], [1]),
    )


@draws("SplitToSequence")
def sequence(g: Draft, operator: str):
    """Inside a branch, so that the graph itself has only tensors."""
    x, kind = small(g, tuple(g.several(2, 2, 5)))
    axis, stacked = g.axis(2), g.between(0, 1)
    body = parser.parse_graph(f"""
        branch () => ({kind.split("[")[0]}[] joined) {{
          place = Constant<value_int = {g.between(-2, 1)}>()
          parts = SplitToSequence<axis = {axis}, keepdims = {1 - stacked}>({x.name})
          part = SequenceAt(parts, place)
          more = SequenceInsert(parts, part{g.pick(["", ", place"])})
          fewer = SequenceErase(more{g.pick(["", ", place"])})
          joined = ConcatFromSequence<axis = {g.axis(2)}, new_axis = {stacked}>(fewer)
        }}""")
    return g.node("If", g.leaf(True), then_branch=body, else_branch=body)
