"""How far float32 results are from float64 ones, with split products and with multiply-adds.

The float64 results are Smalti's own, of the same model with its floats widened. Exits with 1 if
split products leave over 1.5 times the error of multiply-adds.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from models import catalog
from models.benchmark.cases import GPU_CASES, Case, Workload, prepare
from models.command import DEFAULT_BINARY, CommandError, Smalti, shape_flags
from models.reference import relative_l2

LARGEST_RATIO = 1.5


def widen(model: onnx.ModelProto) -> None:
    """Makes a model compute in float64 whatever follows from its float inputs and its weights."""
    graph = model.graph
    known = onnx.shape_inference.infer_shapes(model).graph
    floats = {it.name for it in graph.initializer if it.data_type == TensorProto.FLOAT}
    for value in (*known.input, *known.value_info, *known.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            floats.add(value.name)
    # What follows from sizes alone may decide an index, as T5's position buckets do.
    sources = {it.name for it in graph.input} | {it.name for it in graph.initializer if it.dims}
    sources &= floats
    wide: set[str] = set()
    nodes = []
    for number, node in enumerate(graph.node):
        if any(name in wide or name in sources for name in node.input):
            for port, name in enumerate(node.input):
                if name in floats and name not in wide and not (node.op_type == "Resize" and port):
                    node.input[port] = f"{name}/cast_{number}_{port}"
                    cast = [name], [node.input[port]]
                    nodes.append(helper.make_node("Cast", *cast, to=TensorProto.DOUBLE))
            for attribute in node.attribute:
                if attribute.name in ("to", "stash_type") and attribute.i == TensorProto.FLOAT:
                    attribute.i = TensorProto.DOUBLE
            wide |= floats.intersection(node.output)
        nodes.append(node)
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    for output in graph.output:
        if output.name in wide:
            output.type.tensor_type.elem_type = TensorProto.DOUBLE


def errors_of(load: Workload, arguments: argparse.Namespace) -> tuple[float, float]:
    """Those of the default code, and of the plain target's."""
    flags = ["--device", arguments.device, *shape_flags(load.input_files())]
    narrow = Smalti(arguments.smalti, load.model, load.input_files(), flags)
    model = onnx.load(load.model, load_external_data=False)
    widen(model)
    wide = replace(narrow, model=load.work / f"{load.case.file_name}.float64.onnx")
    wide.model.write_bytes(model.SerializeToString())
    with tempfile.TemporaryDirectory() as folder:
        wide.call("run", "-o", folder)
        exact = {file.stem: np.load(file) for file in Path(folder).glob("*.npy")}
    for name, expected in load.expected().items():
        if relative_l2(expected, exact[name.replace("/", "_")]) > 1e-3:
            raise CommandError(f"in float64, {name} is not what ONNX Runtime gives")
    return narrow.error(exact), narrow.error(exact, *arguments.plain.split())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m models.benchmark.float64", description=__doc__)
    parser.add_argument("cases", nargs="*", type=Case.parse, default=map(Case.parse, GPU_CASES))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--plain", default="--target sm_80", help="flags that give multiply-adds")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--smalti", type=Path, default=DEFAULT_BINARY)
    parser.add_argument("--work", type=Path, default=catalog.CACHE / "benchmark")
    parser.add_argument("--graphs", type=Path, default=catalog.WEIGHTLESS)
    arguments = parser.parse_args()
    loads = [Workload(case, arguments.work) for case in arguments.cases]
    prepare(loads, arguments.graphs)

    def passes(load: Workload) -> bool:
        try:
            default, plain = errors_of(load, arguments)
        except CommandError as error:
            print(f"{load.name:26} {error}", flush=True)
            return False
        print(f"{load.name:26} {default:9.2e} {plain:9.2e} {default / plain:6.2f}", flush=True)
        return default <= LARGEST_RATIO * plain

    print(f"{'':26} {'default':>9} {'plain':>9} {'ratio':>6}")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        return 0 if all(list(pool.map(passes, loads))) else 1


if __name__ == "__main__":
    sys.exit(main())
