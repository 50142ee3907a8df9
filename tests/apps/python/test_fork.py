"""Children of `fork`, as multiprocessing and `gunicorn --preload` make them.

Each test is a program of its own, so that its children can exit in the ordinary way.
"""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import smalti

PRELUDE = """
import itertools, multiprocessing, os, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import smalti
from small_models import session_of

def load(device="cpu", scale=1, **options):
    text = "(float[n,n] x) => (float[n,n] y) <float s = {%d}> { a = MatMul(x, x)  y = Mul(a, s) }"
    return session_of(text % scale, device=device, threads=2, **options)

def check(session, n, scale=1):
    (y,) = session.run(None, {"x": np.ones((n, n), "f")})
    assert y.shape == (n, n) and (y == n * scale).all()

def in_child(work):
    if (child := os.fork()) == 0:
        work()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0

def refusal(work):
    try:
        work()
    except smalti.Unsupported as error:
        return str(error)
    raise AssertionError("it was not refused")
"""
GPUS = [name for name in smalti.devices() if name != "cpu"]


def run(program: str) -> None:
    paths = [str(Path(__file__).parent), str(Path(smalti.__file__).parents[1])]
    # With no cache, so that LLVM runs.
    changes = {"PYTHONPATH": os.pathsep.join(paths), "SMALTI_CACHE_DIR": os.devnull}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(program)]
    with subprocess.Popen(command, env=os.environ | changes, start_new_session=True) as process:
        try:
            assert process.wait(300) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise


def test_a_child_uses_threads_for_old_and_new_sessions_and_exits() -> None:
    run("""
        session = load()
        check(session, 256)

        def work():
            threads = len(os.listdir("/proc/self/task"))
            check(session, 256)
            assert len(os.listdir("/proc/self/task")) == threads + 1
            check(session, 768)
            check(load(scale=2), 256, 2)
            in_child(lambda: check(session, 256))

        in_child(work)
        in_child(lambda: None)
        check(session, 256)
    """)


def test_a_pool_of_processes_shares_a_session() -> None:
    run("""
        session = load()
        check(session, 256)

        def work(n):
            check(session, n)
            return n

        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(work, [256, 200, 30, 256]) == [256, 200, 30, 256]
    """)


@pytest.mark.parametrize(
    "chore",
    ["check(session, 256)", "check(session, 1 + 3**i % 200)", "check(load(scale=i), 8, i)"],
    ids=["runs", "compiles", "loads"],
)
def test_another_thread_is_busy_at_the_fork(chore: str) -> None:
    run(f"""
        session = load()
        check(session, 256)
        done = threading.Event()
        progress = threading.Semaphore(0)

        def labour():
            for i in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                progress.release()
                {chore}

        def work():
            check(session, 256)
            check(session, 300)

        thread = threading.Thread(target=labour)
        thread.start()
        try:
            for _ in range(6):
                progress.acquire()
                done.wait(0.01)
                in_child(work)
        finally:
            done.set()
        thread.join()
    """)


@pytest.mark.parametrize("gpu", GPUS)
def test_a_child_refuses_its_parents_gpu_and_keeps_the_cpu(gpu: str) -> None:
    run(f"""
        session = load({gpu!r})
        check(session, 8)

        def work():
            assert "forked" in refusal(lambda: check(session, 8))
            assert "forked" in refusal(lambda: load({gpu!r}))
            check(load("auto"), 8)

        in_child(work)
        check(session, 8)
    """)


@pytest.mark.skipif("cuda:0" not in GPUS, reason="there is no NVIDIA GPU")
def test_listing_and_cpu_sessions_leave_cuda_to_children() -> None:
    run("""
        assert "CUDAExecutionProvider" in smalti.get_available_providers()
        assert smalti.get_device() == "GPU" and "cuda:0" in smalti.devices()
        check(load(), 8)
        in_child(lambda: check(load("cuda"), 8))
    """)
