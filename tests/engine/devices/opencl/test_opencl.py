"""The command line on an OpenCL device: ONNX's node tests, networks, saved engines, the cache."""

import os
import subprocess
from pathlib import Path

import pytest

from models import catalog, zoo
from models.command import DEFAULT_BINARY, Smalti
from models.data_sets import StoredDataSet, data_sets_in
from tests.conformance import node_tests

BINARY = Path(os.environ.get("SMALTI_BINARY", DEFAULT_BINARY)).resolve()
DEMO = Path(__file__).parents[4] / "models/demo"
ON_OPENCL = ["--device", "opencl"]


def smalti(*words: object, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in (BINARY, *words)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


@pytest.fixture(autouse=True)
def device(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    lines = smalti("devices").stdout.splitlines()
    if not any(line.startswith("opencl:0") and "unusable" not in line for line in lines):
        pytest.skip("no OpenCL device takes SPIR-V")
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("step", [40, pytest.param(1, marks=pytest.mark.full)])
def test_node_tests_pass_at_onnxs_tolerances(step: int) -> None:
    names = [name for name in node_tests.generate() if name not in node_tests.EXCEPTED][::step]
    done = smalti("verify", *ON_OPENCL, "--atol=1e-7", *names, cwd=node_tests.FOLDER)
    assert [line for line in done.stdout.splitlines() if line.startswith("FAIL")] == []
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "resnet18"])
@pytest.mark.full
def test_a_network_matches_onnx_runtime(name: str) -> None:
    for x in data_sets_in(zoo.fetch(name)):
        command = Smalti(BINARY, x.model, StoredDataSet(x.folder).input_files(), ON_OPENCL)
        assert command.error(x.expected()) <= catalog.tolerance(name)


def test_the_demo_runs_from_the_cache_and_from_a_saved_engine(tmp_path: Path) -> None:
    def classify(model: Path, device: str) -> str:
        flags = ["-i", DEMO / "sample.png", "--labels", DEMO / "labels.txt", "--device", device]
        done = smalti("run", model, *flags)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()[1]

    def cached() -> dict[Path, int]:
        return {path: path.stat().st_ino for path in tmp_path.glob("cache/kernels/*")}

    model, saved = DEMO / "shapes.onnx", tmp_path / "shapes.smalti"
    smalti("build", model, "--target", "spirv", "--shape", "image=1x3x32x32", "-o", saved)
    answer = classify(saved, "opencl")
    assert cached() == {}
    assert classify(model, "opencl") == answer
    binaries = cached()
    assert binaries
    assert classify(model, "opencl") == answer
    assert cached() == binaries
    assert classify(model, "cpu") == answer


def test_compare_needs_no_cuda_beside_another_device() -> None:
    done = smalti("compare", DEMO / "shapes.onnx")
    assert done.returncode == 0, done.stderr
