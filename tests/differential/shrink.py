"""Makes a failing case smaller."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import helper

from tests.differential.case import STORED, Case, is_float, model_of, port, reads_of
from tests.differential.judge import enclose

ATTEMPTS = 60


def rebuilt(case: Case, outputs: list[str], feed: dict, symbolic: bool = True) -> Case:
    """The part of the case that computes `outputs` from `feed`."""
    graph, types = case.model.graph, case.types()
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - feed.keys():
            nodes.insert(0, node)
            needed.update(reads_of(node))
    made = [name for node in nodes for name in node.output]
    feed = {name: it for name, it in feed.items() if name in needed and name not in made}
    declared = {
        it.name: it for it in graph.input if symbolic and case.feed[it.name] is feed.get(it.name)
    }
    smaller = helper.make_graph(
        nodes,
        graph.name,
        [declared.get(name) or port(name, it.dtype, it.shape) for name, it in feed.items()],
        [port(name, types[name]) for name in outputs],
        [it for it in graph.initializer if it.name in needed],
        value_info=[port(name, types[name]) for name in made if name not in outputs],
    )
    return Case(model_of(smaller, case.opset), feed)


def simplifications(case: Case) -> Iterator[Case]:
    """Each is smaller in its nodes, its outputs, its symbols or its inputs."""
    graph = case.model.graph
    values = [name for name, dtype in case.types().items() if dtype in STORED]
    for name in sorted(values, key=lambda it: int(it[1:])):
        if [name] != case.outputs:
            yield rebuilt(case, [name], case.feed)
    for name in case.outputs if len(case.outputs) > 2 else ():
        yield rebuilt(case, [it for it in case.outputs if it != name], case.feed)
    for name, allowed in reversed(enclose(rebuilt(case, values, case.feed), {}).items()):
        if name not in case.outputs and not allowed.free.any():
            yield rebuilt(case, case.outputs, case.feed | {name: allowed.array()})
    if any(size.dim_param for it in graph.input for size in it.type.tensor_type.shape.dim):
        yield rebuilt(case, case.outputs, case.feed, symbolic=False)
    for name, array in case.feed.items():
        for axis in (
            axis for axis, size in enumerate(array.shape) if size > 1 and is_float(array.dtype)
        ):
            for half in np.array_split(array, 2, axis):
                smaller = rebuilt(case, case.outputs, case.feed | {name: half.copy()})
                if is_valid(smaller):
                    yield smaller


def is_valid(case: Case) -> bool:
    try:
        onnx.shape_inference.infer_shapes(case.model, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def size_of(case: Case) -> tuple:
    graph = case.model.graph
    symbols = sum(
        bool(size.dim_param) for it in graph.input for size in it.type.tensor_type.shape.dim
    )
    return len(graph.node), len(graph.output), symbols, sum(it.size for it in case.feed.values())


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    attempts, candidates = 0, simplifications(case)
    while attempts < ATTEMPTS and (smaller := next(candidates, None)):
        if size_of(smaller) < size_of(case):
            attempts += 1
            if fails(smaller):
                case, candidates = smaller, simplifications(smaller)
    return case
