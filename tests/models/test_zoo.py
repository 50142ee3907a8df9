import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import catalog, reference, zoo
from models.samples import make_inputs


def test_a_test_folder_passes_verify(graphs: Path, binary: Path, tmp_path: Path) -> None:
    folder = zoo.fetch("unet-random", tmp_path / "models", graphs)
    assert list(folder.parent.iterdir()) == [folder]
    done = subprocess.run(
        [binary, "verify", folder, "--device", "cpu"], capture_output=True, text=True, check=True
    )
    assert re.search(r"[1-9]\d* passed, 0 failed$", done.stdout)


def test_a_padded_batch_hides_the_ends_of_all_sequences_but_the_first() -> None:
    graph = onnx.parser.parse_graph("""
        tokens (int64[batch, length] attention_mask) => (int64[batch, length] y) {
            y = Identity(attention_mask)
        }""")
    inputs = make_inputs(graph, 3, 8, padded=True)
    assert inputs["attention_mask"].sum(axis=1).tolist() == [8, 5, 3]


@pytest.mark.parametrize(
    ("actual", "error"),
    [([3, 4], 0), ([3, 5], 0.2), ([3, np.nan], np.inf), ([[3, 4]], np.inf)],
)
def test_relative_l2(actual: list[float], error: float) -> None:
    assert reference.relative_l2(np.array(actual), np.array([3.0, 4.0])) == pytest.approx(error)


def test_integers_must_be_equal() -> None:
    assert reference.relative_l2(np.array([10**9]), np.array([10**9])) == 0
    assert reference.relative_l2(np.array([10**9 + 1]), np.array([10**9])) == np.inf


def test_a_package_out_of_reach_is_a_download_error(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(catalog, "WHEELS", tmp_path / "wheels")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(zoo.DownloadError, match=r"magika==\S+ cannot be downloaded"):
        zoo.fetch("magika", tmp_path)
