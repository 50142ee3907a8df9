"""Writes the fuzzers' first inputs to FOLDER/import and FOLDER/npy: python seeds.py FOLDER

The models are those that the tests spell out in ONNX's text syntax.
"""

import itertools
import re
import sys
from pathlib import Path

import numpy as np
import onnx.parser

TESTS = Path(__file__).parents[1]
HEADER = '<ir_version: 10, opset_import: ["": 23, "local": 1, "com.microsoft": 1]> g '
LITERAL = re.compile(r'R"\((.*?)\)"|"""(.*?)"""|"([^"\n]*)"', re.DOTALL)


def write_models(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for source in [*TESTS.rglob("*.cpp"), *TESTS.rglob("*.py")]:
        for number, literal in enumerate(LITERAL.findall(source.read_text())):
            text = "".join(literal)
            if "=>" not in text or "(" not in text:
                continue
            try:
                model = onnx.parser.parse_model(HEADER + text[text.index("(") :])
            except (onnx.parser.ParseError, RuntimeError, ValueError):
                continue  # A format string, or part of a model.
            (folder / f"{source.stem}-{number}").write_bytes(model.SerializeToString())


def write_arrays(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    types = ["?", "i1", "<u2", ">i4", "<i8", "<f2", "<f4", ">f8", "g", "<c8", ">c16", "G"]
    shapes = [(), (0, 3), (2, 3, 2)]
    for number, (kind, shape, order) in enumerate(itertools.product(types, shapes, "CF")):
        with (folder / str(number)).open("wb") as file:
            np.lib.format.write_array(file, np.ones(shape, kind, order), (1 + number % 3, 0))


if __name__ == "__main__":
    write_models(Path(sys.argv[1]) / "import")
    write_arrays(Path(sys.argv[1]) / "npy")
