"""An index out of range fails the run, also where the result could not depend on it."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.conformance.test_conformance import BINARY, DEVICE
from tests.conformance.test_forms import parse

# Each reads or writes `x`, of one row, at the positions `i`.
NODES = {
    "gather": "y = Gather(x, i)",
    "gather_elements": "f = Reshape(x, flat)  y = GatherElements(f, i)",
    "gather_nd": "j = Unsqueeze(i, flat)  y = GatherND(x, j)",
    "gather_of_a_computed_row": "e = Exp(x)  g = Gather(e, i)  y = Neg(g)",
    "gather_into_a_product": "g = Gather(x, i)  y = MatMul(g, g)",
    "gather_of_a_constant": "c = Constant<value_floats = [4.0]>()  y = Gather(c, i)",
    "gather_of_equal_integers": """c = Constant<value_ints = [4, 4]>()  j = Add(i, i)
        g = Gather(c, j)  y = Cast<to = 1>(g)""",
    "scatter": "f = Reshape(x, flat)  u = Cast<to = 1>(i)  y = ScatterElements(f, i, u)",
    "roi_align": """r = Constant<value = float[2,4] {0, 0, 1, 1, 0, 0, 1, 1}>()
        y = RoiAlign(x, r, i)""",
}


def run(graph: str, inputs: list[np.ndarray], folder: Path) -> subprocess.CompletedProcess[str]:
    onnx.save(parse(18, graph), folder / "model.onnx")
    command = [BINARY, "run", folder / "model.onnx", "--device", DEVICE]
    for number, array in enumerate(inputs):
        np.save(folder / f"{number}.npy", array)
        command += ["-i", folder / f"{number}.npy"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(autouse=True)
def cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("rows", ["1", "n"])
@pytest.mark.parametrize("name", NODES)
def test_an_index_past_a_single_row_is_reported(name: str, rows: str, tmp_path: Path) -> None:
    graph = f"""(float[{rows},1,1,1] x, int64[2] i) => (float[] y) <int64[1] flat = {{-1}}> {{
        {NODES[name]} }}"""
    x = np.ones((1, 1, 1, 1), "f")
    assert run(graph, [x, np.array([0, 0])], tmp_path).stderr == ""
    done = run(graph, [x, np.array([0, 1])], tmp_path)
    assert done.returncode == 2
    assert "an index is out of range" in done.stderr


def test_an_empty_input_is_not_blamed_for_its_size(tmp_path: Path) -> None:
    graph = "(float[n] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    done = run(graph, [np.zeros(0, "f"), np.array([0])], tmp_path)
    assert 'Gather "y": cannot index an empty axis' in done.stderr


@pytest.mark.parametrize("locale", ["tr_TR.UTF-8", "az", "no such locale"])
def test_a_locale_that_is_not_obeyed_is_refused(locale: str, tmp_path: Path) -> None:
    graph = f"""(int64[1] x) => (int64[1] y) {{ text = Cast<to = 8>(x)
        upper = StringNormalizer<case_change_action = "UPPER", locale = "{locale}">(text)
        y = Cast<to = 7>(upper) }}"""
    done = run(graph, [np.array([1])], tmp_path)
    assert done.returncode == 3
    assert f'StringNormalizer "upper": locale "{locale}" is not supported' in done.stderr
