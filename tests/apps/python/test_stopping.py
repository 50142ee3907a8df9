"""RunOptions.terminate and Ctrl-C, on a loop that would not end."""

import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np
import onnxruntime
import pytest

import smalti
from tests.apps.python.small_models import session_of

COUNT = """(int64 trips, float x) => (float y) <bool yes = {1}> {
    y = Loop(trips, yes, x) <body = step (int64 i, bool go, float v) => (bool on, float w)
        <float one = {1}> { on = Identity(go)  w = Add(v, one) }> }"""
FOREVER, FEW = {"trips": 2**62, "x": 0.0}, {"trips": 3, "x": 0.0}


def soon(action: Callable[..., object], *arguments: object) -> None:
    threading.Timer(0.2, action, arguments).start()


def press_control_c() -> None:
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def session() -> Iterator[smalti.InferenceSession]:
    """It has compiled its code, and must still work afterwards."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    session = session_of(COUNT, threads=1)
    assert session.run(None, FEW) == [3]
    yield session
    signal.signal(signal.SIGINT, before)
    assert session.run(None, FEW) == [3]


@pytest.mark.parametrize("ort", [smalti, onnxruntime], ids=lambda ort: ort.__name__)
def test_terminate_stops_each_kind_of_run(
    session: smalti.InferenceSession, ort: ModuleType
) -> None:
    options, binding = ort.RunOptions(), session.io_binding()
    for name, value in FOREVER.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("y")
    for run in (
        lambda: session.run(None, FOREVER, options),
        lambda: session.run_with_iobinding(binding, options),
        lambda: session.run_dlpack(None, FOREVER, options),
        lambda: session.run_into({"y": np.zeros((), "f4")}, FOREVER, options),
    ):
        soon(setattr, options, "terminate", True)
        with pytest.raises(smalti.Error, match="terminate"):
            run()
        options.terminate = False
        assert session.run(None, FEW, options) == [3]


def test_terminate_stops_runs_on_other_threads(session: smalti.InferenceSession) -> None:
    options, messages = smalti.RunOptions(), queue.Queue()
    for _ in range(2):
        session.run_async(None, FOREVER, lambda *answer: messages.put(answer[2]), None, options)
    soon(setattr, options, "terminate", True)
    assert ["terminate" in messages.get(timeout=60) for _ in range(2)] == [True, True]


@pytest.mark.parametrize("trips", [3, 2**62])
def test_a_program_exits_while_a_daemon_thread_runs(trips: int) -> None:
    program = f"""
import threading, time, smalti
from tests.apps.python.small_models import session_of
session, options = session_of({COUNT!r}, threads=1), smalti.RunOptions()
session.run(None, {FEW})
def serve():
    while True:
        session.run(None, {FEW | {"trips": trips}}, options)
threading.Thread(target=serve, daemon=True).start()
time.sleep(0.2)
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
slow = Slow()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=environment, timeout=120, check=True)


def test_control_c_stops_a_run(session: smalti.InferenceSession) -> None:
    with pytest.raises(KeyboardInterrupt):
        soon(press_control_c)
        session.run(None, FOREVER)


def test_a_handler_that_returns_lets_the_run_go_on(session: smalti.InferenceSession) -> None:
    options = smalti.RunOptions()
    signal.signal(signal.SIGINT, lambda *_: soon(setattr, options, "terminate", True))
    with pytest.raises(smalti.Error, match="terminate"):
        soon(press_control_c)
        session.run(None, FOREVER, options)


def test_a_handler_cannot_start_another_run(session: smalti.InferenceSession) -> None:
    signal.signal(signal.SIGINT, lambda *_: session.run(None, FEW))
    with pytest.raises(smalti.Unsupported, match="signal handler"):
        threading.Timer(1, press_control_c).start()
        session.run(None, FOREVER)


def counter_in_use(options: smalti.RunOptions) -> tuple[smalti.InferenceSession, threading.Event]:
    """A session whose state is 3, which another thread runs until `options` stop it."""
    text = COUNT.replace("(float y)", "(float y, float z)")[:-1] + "z = Neg(y) }"
    session, stopped = session_of(text, state={"x": "y"}, threads=1), threading.Event()
    assert session.run(None, {"trips": 3}) == [-3]
    session.run_async(None, {"trips": 2**62}, lambda *_: stopped.set(), None, options)
    assert not stopped.wait(1)
    return session, stopped


def test_stopped_runs_leave_states_and_their_turn() -> None:
    first, second = smalti.RunOptions(), smalti.RunOptions()
    session, stopped = counter_in_use(first)
    soon(setattr, second, "terminate", True)
    with pytest.raises(smalti.Error, match="terminate"):
        session.run(None, {"trips": 2**62}, second)
    first.terminate = True
    assert stopped.wait(60)
    assert session.read_state("x") == 3


def test_a_child_does_not_wait_for_its_parents_turn() -> None:
    def in_child() -> None:
        with pytest.raises(smalti.Unsupported, match="forked"):
            session.run(None, {"trips": 2})
        answers = queue.Queue()
        fresh = session.with_new_states()
        fresh.run_async(None, {"trips": 2}, lambda *answer: answers.put(answer[0]), None)
        assert answers.get(timeout=60) == [-2]

    options = smalti.RunOptions()
    session, stopped = counter_in_use(options)
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    options.terminate = True
    child.join(90)
    assert (child.exitcode, stopped.wait(60)) == (0, True)
