"""Sharing an NVIDIA GPU with PyTorch in one process. These skip without both."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from small_models import session_of

import smalti

if "cuda:0" not in smalti.devices():
    pytest.skip("there is no NVIDIA GPU", allow_module_level=True)
torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("this PyTorch has no CUDA", allow_module_level=True)

# Several kernels, in two branches.
BRANCHES = """(float[n,64] x, float[64,64] w) => (float[n,64] y) {
    a = MatMul(x, w)  p = Softmax(a)  b = MatMul(p, w)
    s = Tanh(x)  c = MatMul(s, w)  d = Softmax <axis = 0> (c)  y = Add(b, d) }"""


def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def run_new_shapes(sizes: range) -> None:
    """Each size makes a graph; some also compile, allocate and free. Then all is released."""
    session = session_of(BRANCHES, device="cuda")
    random = np.random.default_rng(0)
    w = random.standard_normal((64, 64), np.float32) / 8
    for n in sizes:
        x = random.standard_normal((n, 64), np.float32)
        (y,) = session.run(None, {"x": x, "w": w})
        expected = softmax(x @ w, 1) @ w + softmax(np.tanh(x) @ w, 0)
        np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-5)


@contextmanager
def repeating(action: Callable[[], None]) -> Iterator[None]:
    """Repeats `action` on another thread, and raises what it raises."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        repeats = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeats.result()


def test_new_shapes_while_another_thread_synchronises_and_empties_the_cache() -> None:
    def disturb() -> None:
        total = torch.ones(1 << 20, device="cuda").sum().item()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        assert total == 1 << 20

    disturb()
    with repeating(disturb), repeating(torch.cuda.synchronize):
        run_new_shapes(range(1, 1000))


def test_another_threads_capture_survives() -> None:
    x = torch.ones(8, device="cuda")
    y = x * 2 + 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as pool:
        y = x * 2
        pool.submit(run_new_shapes, range(1, 100, 7)).result()
        y = y + 1
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [7] * 8
