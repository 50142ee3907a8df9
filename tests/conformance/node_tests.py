"""ONNX's node tests as folders, the list of those that do not pass, and the table of operators.

After a change to either the operators or exceptions.txt, bring the table up to date:

    python -m tests.conformance.node_tests
"""

import re
import shutil
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / f"node-cases-{onnx.__version__}"
PAGE = ROOT / "docs/reference/operators.md"
MARKER = "<!-- The rest is written by `python -m tests.conformance.node_tests`. -->\n"


def exceptions(kind: str) -> dict[str, str]:
    """The cases of one kind in exceptions.txt, with the rest of their lines."""
    lines = Path(__file__).with_name("exceptions.txt").read_text().splitlines()
    fields = [line.split(maxsplit=2) for line in lines if line and not line.startswith("#")]
    return {name: rest for name, its_kind, rest in fields if its_kind == kind}


REFUSED = exceptions("refused")
ROUNDED = exceptions("rounded")
DIFFERING = exceptions("differs")
RANDOM = exceptions("random")
EXCEPTED = REFUSED | ROUNDED | DIFFERING | RANDOM


def serialise(value: object, declared: onnx.TypeProto) -> bytes:
    if declared.HasField("optional_type"):
        return numpy_helper.from_optional(value).SerializeToString()
    if declared.HasField("sequence_type"):
        return numpy_helper.from_list(value).SerializeToString()
    if isinstance(value, onnx.TensorProto):
        return value.SerializeToString()
    return numpy_helper.from_array(np.asarray(value)).SerializeToString()


def write_data_set(
    folder: Path, graph: onnx.GraphProto, inputs: list[object], outputs: list[object]
) -> None:
    folder.mkdir()
    for role, ports, values in (("input", graph.input, inputs), ("output", graph.output, outputs)):
        for number, (port, value) in enumerate(zip(ports, values, strict=False)):
            (folder / f"{role}_{number}.pb").write_bytes(serialise(value, port.type))


def generate() -> list[str]:
    """The cases' names. Their folders are written once for each version of ONNX."""
    if not FOLDER.exists():
        partial = FOLDER.with_name(FOLDER.name + "-partial")
        shutil.rmtree(partial, ignore_errors=True)
        with warnings.catch_warnings(action="ignore"):
            cases = node.collect_testcases(None)
        for case in cases:
            folder = partial / case.name.removeprefix("test_")
            folder.mkdir(parents=True)
            onnx.save(case.model, folder / "model.onnx")
            for number, (inputs, outputs) in enumerate(case.data_sets):
                data_set = folder / f"test_data_set_{number}"
                write_data_set(data_set, case.model.graph, inputs, outputs)
        partial.rename(FOLDER)
    return sorted(folder.name for folder in FOLDER.iterdir())


def imported_operators() -> set[str]:
    rows = "".join(
        file.read_text() for file in ROOT.glob("importers/onnx/operators/*_operators.cpp")
    )
    return set(re.findall(r'^    \{"([A-Z]\w*)",', rows, re.MULTILINE))


def operator_table() -> str:
    names = generate()
    cases = defaultdict(list)
    for name in names:
        nodes = onnx.load(FOLDER / name / "model.onnx").graph.node
        if len(nodes) == 1 and "_expanded" not in name:
            cases[nodes[0].op_type].append(name)
    imported = imported_operators()
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    passed = len(names) - len(EXCEPTED)
    summary = (
        f"{len(imported & standard)} of the {len(standard)} operators of ONNX {onnx.__version__}"
        f" are imported. Of its {len(names)} node tests, {passed} ({passed / len(names):.1%}) pass"
        f" on the CPU, {len(ROUNDED)} more pass at a wider tolerance, {len(RANDOM)} expect NumPy's"
        f" random numbers, {len(DIFFERING)} differ as the table above says and {len(REFUSED)} are"
        " refused."
    )
    if missing := sorted(standard - imported):
        summary += f" Not imported: {', '.join(missing)}."
    lines = ["", textwrap.fill(summary, 100), ""]
    lines += ["| Operator | Node tests that run | The others are refused for |", "|---|---|---|"]
    for operator in sorted(imported):
        refused = [REFUSED[name] for name in cases[operator] if name in REFUSED]
        count = f"{len(cases[operator]) - len(refused)} of {len(cases[operator])}"
        lines.append(f"| {operator} | {count} | {'; '.join(sorted(set(refused)))} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + operator_table())
