"""What the server compiles before it is ready, and while it serves. Each cache starts empty."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.apps.server.harness import (
    LOOK_UP,
    PROGRAM,
    TWICE,
    Server,
    environment_of,
    serving,
    tensor,
    write_models,
)

# The size of `at` depends on the data, so this runs in two segments.
POSITIVES = """(float[n] x) => (float[k] y) <float zero = {0}, int64[1] first = {0}> {
    keep = Greater(x, zero)  at = NonZero(keep)  flat = Squeeze(at, first)
    kept = Gather(x, flat)  y = Add(kept, kept) }"""
# Made-up integers are ones.
UNTIL_ZERO = """(int64[1] x) => (int64[1] y) { go = Cast<to = 9>(x)
    y = Loop("", go, x) <body = b (int64 i, bool[1] c, int64[1] a) => (bool[1] d, int64[1] e) {
        d = Cast<to = 9>(a)  e = Mul(a, a) }> }"""


def afresh(folder: Path, *flags: object) -> contextlib.AbstractContextManager[Server]:
    return serving(folder, *flags, cache=folder / ".cache")


def write_samples(folder: Path, *arrays: np.ndarray) -> None:
    for number, array in enumerate(arrays):
        (folder / str(number)).mkdir(parents=True)
        np.save(folder / str(number) / "x.npy", array)


def refusal(folder: Path, *flags: str) -> tuple[int, str]:
    command = [PROGRAM, folder, "--port", "0", "--device", "cpu", *flags]
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment_of(), timeout=120
    )
    return done.returncode, done.stderr


@pytest.mark.parametrize("flags", [[], ["--deterministic"]], ids=["usual", "deterministic"])
@pytest.mark.parametrize("place", ["m", "m/3/model"])
def test_samples_are_compiled_for_and_not_counted(
    tmp_path: Path, place: str, flags: list[str]
) -> None:
    write_models(tmp_path, {place: TWICE})
    write_samples(tmp_path / f"{place}.samples", np.ones((1, 30)), np.ones((1, 500)))
    with afresh(tmp_path, "--max-compilations", 1, *flags) as server:
        assert server.statistics("m")["execution_count"] == 0
        for size in 30, 500:
            assert server.infer("m", tensor([1] * size, [1, size])).data == [2] * size
        assert server.metric("compilations_total") == 0
        assert server.infer("m", tensor([1] * 100, [1, 100])).data == [2] * 100
        assert server.metric("compilations_total") == 1
        assert "samples" not in server.log()


def test_a_model_in_segments_warms_up_on_made_up_inputs(tmp_path: Path) -> None:
    write_models(tmp_path, {"m": POSITIVES})
    with afresh(tmp_path, "--shape", "m/x=1..64", "--max-compilations", 0) as server:
        for size in 1, 2, 7, 64:
            assert server.infer("m", tensor([3] * size, [size])).data == [6] * size
            assert server.infer("m", tensor([-3] * size, [size])).data == []
        assert "warm-up" not in server.log()


def test_a_failure_on_made_up_inputs_is_only_logged(tmp_path: Path) -> None:
    write_models(tmp_path, {"endless": UNTIL_ZERO, "huge": POSITIVES})
    with afresh(tmp_path, "--warm-up-timeout", 0.2, "--shape", "huge/x=1..2000000000") as server:
        assert "endless: a warm-up on made-up inputs failed" in server.log()
        assert "--warm-up-timeout" in server.log()
        assert 'input "x" would be over --max-tensor' in server.log()
        assert server.infer("endless", tensor([0], [1], "INT64")).data == [0]


@pytest.mark.parametrize(
    ("model", "sample", "status", "words"),
    [
        (LOOK_UP, np.array([9]), 2, "m.samples/1: "),
        (LOOK_UP, np.array([[0]]), 2, "m.samples/1/x.npy is int64[1,1]"),
        (UNTIL_ZERO, np.array([1]), 1, "m.samples/1: it ran for over the 3 s"),
    ],
    ids=["data", "shape", "endless"],
)
def test_a_sample_that_fails_is_named(
    tmp_path: Path, model: str, sample: np.ndarray, status: int, words: str
) -> None:
    write_samples(write_models(tmp_path, {"m": model}) / "m.samples", np.array([0]), sample)
    code, log = refusal(tmp_path, "--warm-up-timeout", "3")
    assert (code, words in log) == (status, True), log


def test_says_which_samples_are_misplaced_or_missing(tmp_path: Path) -> None:
    write_models(tmp_path, {"m/1/model": TWICE})
    for place in "m.samples", "m/model.samples", "m/1/model.samples":
        (tmp_path / place).mkdir()
    code, log = refusal(tmp_path)
    assert (code, log.count("samples is not used")) == (2, 2)
    assert "1/model.samples has no .npy" in log


def test_deterministic_joins_no_requests(tmp_path: Path) -> None:
    write_models(tmp_path, {"m": TWICE})
    with serving(tmp_path, "--deterministic") as server, ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda it: server.infer("m", tensor([it], [1, 1])).data, range(64))
        assert list(answers) == [[2 * it] for it in range(64)]
        assert server.statistics("m")["execution_count"] == 64
    code, log = refusal(tmp_path, "--deterministic", "--max-batch", "8")
    assert (code, "excludes" in log) == (2, True)
