"""A slice of the seeds on each kind of code that this machine can run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import smalti

ROOT = Path(__file__).parents[2]
full = pytest.mark.full


def run(*flags):
    jobs = len(os.sched_getaffinity(0))
    done = subprocess.run(
        [sys.executable, "-m", "tests.differential", f"--jobs={jobs}", *flags],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(Path(smalti.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("seeds", ["0-1000", pytest.param("1000-10000", marks=full)])
def test_the_cpu(seeds):
    run("--seeds", seeds)


@pytest.mark.parametrize("seeds", ["10000-10200", pytest.param("10200-12000", marks=full)])
def test_the_oldest_x86(seeds):
    run("--seeds", seeds, "--target=x86-64")


@full
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_an_emulated_gpu(target):
    run("--seeds=12000-12500", "--target", target, "--precision=bf16")


@pytest.mark.parametrize("seeds", ["13000-13200", pytest.param("13200-16000", marks=full)])
def test_an_nvidia_gpu(seeds):
    if "CUDAExecutionProvider" not in smalti.get_available_providers():
        pytest.skip("no NVIDIA GPU")
    run("--seeds", seeds, "--device=cuda", "--precision=bf16")
