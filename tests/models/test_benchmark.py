import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import reference
from models.benchmark import report
from models.benchmark.cases import CPU_CASES, GPU_CASES, Case, Workload, prepare
from models.command import read_tensor

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(graphs: Path, tmp_path: Path) -> Workload:
    load = Workload(Case.parse("unet:9"), tmp_path / "work")
    prepare([load], graphs)
    return load


def benchmark(binary: Path, load: Workload, *flags: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "models.benchmark", str(load.case), "--device", "cpu"]
    command += ["--threads", "1", "--smalti", str(binary), "--work", str(load.work), *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_case_names() -> None:
    assert Case.parse("bert_384:32") == Case("bert", batch=32, length=384)
    assert [str(Case.parse(text)) for text in GPU_CASES + CPU_CASES] == GPU_CASES + CPU_CASES


@pytest.mark.parametrize("text", ["alexnet:1", "bert:1", "unet_128:1", "unet", "unet:0"])
def test_a_malformed_case_is_refused(text: str) -> None:
    with pytest.raises(ValueError):
        Case.parse(text)


def test_the_repeated_reference_is_that_of_the_whole_batch(load: Workload) -> None:
    inputs = {name: np.load(file) for name, file in load.input_files().items()}
    whole = reference.run(reference.open_session(load.model), inputs)["output"]
    assert reference.relative_l2(load.expected()["output"], whole) < 1e-6
    assert all(reference.relative_l2(np.roll(whole, by, 0), whole) > 0.01 for by in range(1, 9))


def test_smalti_is_timed_beside_onnx_runtime(binary: Path, load: Workload) -> None:
    done = benchmark(binary, load)
    assert done.returncode == 0, done.stdout + done.stderr
    (result,) = json.loads((load.work / "out/results.json").read_text())
    assert result["error"] < 1e-4
    speedup = result["measured_peers"]["onnxruntime"] / result["figures"]["median_ms"]
    assert f"Geometric mean speedup: {speedup:.2f}x" in done.stdout


def test_each_data_set_of_a_zoo_folder_is_a_row(
    binary: Path, load: Workload, graphs: Path, tmp_path: Path
) -> None:
    folders = ["--graphs", str(graphs), "--models", str(tmp_path / "models")]
    done = benchmark(binary, load, *folders, "--zoo", "unet-random")
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((load.work / "out/results.json").read_text())
    assert [result["case"] for result in results] == ["unet:9", "unet-random/0", "unet-random/1"]
    assert all(result["measured_peers"]["onnxruntime"] > 0 for result in results)


def test_a_wrong_answer_fails_and_has_no_speedup(binary: Path, load: Workload) -> None:
    np.savez(load.expected_file, output=1.001 * load.expected()["output"])
    done = benchmark(binary, load)
    assert done.returncode == 1
    assert "unet:9: the error is over 0.0001" in done.stdout
    assert "Geometric mean" not in done.stdout


def test_the_cpu_benchmark_reports_time_memory_and_starts_and_refuses_wrong_answers(
    binary: Path, graphs: Path, tmp_path: Path
) -> None:
    command = [sys.executable, "-m", "models.benchmark.cpu", "unet-random", "--threads=1"]
    command += ["--rounds=1", "--seconds=0", f"--timer={binary.with_name('smalti_timer')}"]
    command += [f"--graphs={graphs}", f"--models={tmp_path}", f"--json={tmp_path / 'rows.json'}"]
    command += ["--peers", "onnxruntime"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    (row,) = json.loads((tmp_path / "rows.json").read_text())
    speedup = row["milliseconds"]["onnxruntime"] / row["milliseconds"]["smalti"]
    assert f"geometric mean speedup {speedup:.2f}x" in done.stdout
    weights = (tmp_path / "unet-random/model.onnx").stat().st_size / 1e6
    assert min(row["peak_megabytes"].values()) > weights
    assert row["cold_start_seconds"] > 0 and row["cached_start_seconds"] > 0

    file = tmp_path / "unet-random/test_data_set_0/output_0.pb"
    onnx.save_tensor(onnx.numpy_helper.from_array(1.001 * read_tensor(file), "output"), file)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "smalti's error is 1.0e-03" in done.stdout and "geometric mean" not in done.stdout


@pytest.mark.full
def test_the_runtime_library_runs_real_networks(binary: Path) -> None:
    command = [sys.executable, "-m", "models.benchmark.shipped", "--rounds=1", "--smalti", binary]
    assert subprocess.check_output(command, text=True).count("same bits") == 3


def test_a_slow_process_is_ended(binary: Path, load: Workload) -> None:
    done = benchmark(binary, load, "--timeout", "0.001")
    assert done.returncode == 1
    assert "unet:9: bench took over 0.001 s" in done.stdout


def test_recorded_figures_are_labelled_and_give_way_to_measured_ones() -> None:
    result = report.Result(
        "resnet50:1",
        measured_peers={"eager": 4.0},
        recorded_peers={"eager": 1.0, "compiled": 3.0},
        figures={"median_ms": 2.0},
    )
    cells = [cell.strip() for cell in report.row(result, ("eager", "compiled")).split("|")]
    assert cells[1:6] == ["resnet50:1", "2.000", "4.000", "3.000 (r)", "1.50x"]
    assert "recorded on a card" in report.summary([result], "a card")


def test_the_late_third_has_a_mean_of_its_own() -> None:
    results = [
        report.Result(case, measured_peers={"eager": ms}, figures={"median_ms": 1.0})
        for case, ms in [("resnet50:1", 8.0), ("hifigan:4", 2.0)]
    ]
    assert report.summary(results, "a card", ["hifigan:4"]).splitlines() == [
        "Geometric mean speedup: 4.00x (2 of 2 cases)",
        "Of the late third: 2.00x (1 of 1 cases)",
    ]


def test_photographs_are_classified_as_onnx_runtime_does(binary: Path) -> None:
    flags = ["--smalti", binary, "--count=3", "--size=320x200", "--rounds=1", "--long=7"]
    command = [sys.executable, "-m", "models.benchmark.photos", *flags]
    command += ["--model", ROOT / "models/demo/shapes.onnx"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "With the same filter, top-1 agrees in 3 of 3" in done.stdout
    assert "| The script, on one thread |" in done.stdout and "7 files: " in done.stdout
