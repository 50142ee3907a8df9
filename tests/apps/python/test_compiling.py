"""Compiling in the background, ahead of time into an engine, and in view of a terminal."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from small_models import ADD, serialised
from test_fork import run
from test_generation import GREEDY, events_of, model  # noqa: F401

import smalti
from tests.apps.server.test_warm_up import POSITIVES
from tests.apps.terminal import TIMER, hold_back, on_a_terminal

SUM = "(float[n] x, float[1] past) => (float[n] y, float[1] present) {\
    y = Add(x, past)  present = ReduceSum(y) }"
# Each size is in a bucket of its own, so the background has a queue when this ends.
BUSY = """
        def busy(scale=1):
            session = load(scale=scale, compile_in_background=True)
            for n in 3, 20, 50, 100, 200:
                check(session, n, scale)
            return session
"""


def empty_cache(monkeypatch: pytest.MonkeyPatch, folder: Path) -> Path:
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(folder / "cache"))
    return folder / "cache"


def files_in(folder: Path) -> set[Path]:
    return {it for it in folder.rglob("*") if it.is_file()}


def test_the_background_compiles_what_a_run_would_have(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    cache = empty_cache(monkeypatch, tmp_path)
    path = tmp_path / "add.onnx"  # Of a file, each bucket is cached, and not just its code
    path.write_bytes(serialised(ADD))
    session = smalti.InferenceSession(path, device="cpu", compile_in_background=True)
    at_load = files_in(cache)
    a = np.ones((50, 3), "f")
    assert (session.run(["sum"], {"a": a, "b": a})[0] == 2).all()
    session.await_compilation()
    compiled = files_in(cache)
    assert set() < at_load < compiled
    usual = smalti.InferenceSession(path, device="cpu")
    assert (usual.run(["sum"], {"a": a, "b": a})[0] == 2).all()
    usual.await_compilation()
    assert files_in(cache) == compiled


def test_sessions_end_on_any_thread_while_the_background_compiles() -> None:
    run(f"""{BUSY}
        import gc

        def churn(scale):
            for _ in range(3):
                session = busy(scale)
                other = session.with_new_states()
                del session
                check(other, 300, scale)
                other.cycle = other
                del other
                gc.collect()

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(churn, [2, 3]))
    """)


@pytest.mark.parametrize(
    "ending",
    [
        "session = busy()",
        "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(busy()))",
        "threading.Thread(target=busy().await_compilation, daemon=True).start()",
        "threading.Thread(target=[busy()].clear, daemon=True).start()",
    ],
    ids=["kept", "leaked", "awaited", "destroyed"],
)
def test_a_process_exits_while_the_background_compiles(ending: str) -> None:
    run(f"""{BUSY}
        {ending}
    """)


def test_a_process_forks_while_the_background_compiles() -> None:
    run(f"""{BUSY}
        def work():
            for n in 200, 100, 300:
                check(session, n)
            session.await_compilation()
            check(session, 300)

        for chore in work, lambda: None, lambda: globals().pop("session"):
            session = busy()
            in_child(chore)
            session.await_compilation()
            check(session, 200)
    """)


@pytest.mark.parametrize(
    ("text", "state", "past", "expected"),
    [(POSITIVES, None, {}, [2, 6]), (SUM, {"past": "present"}, {"past": [0]}, [4, 1, 6])],
    ids=["segments", "states"],
)
def test_builds_an_engine_from_samples(
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    text: str,
    state: dict[str, str] | None,
    past: dict[str, list[int]],
    expected: list[int],
) -> None:
    source, engine = tmp_path / "m.onnx", tmp_path / "m.smalti"
    source.write_bytes(serialised(text))
    samples = [{"x": np.linspace(-1, 2, size, dtype="f"), **past} for size in (4, 30)]
    assert smalti.build_engine(source, engine, device="cpu", samples=samples, state=state) is None
    cache = empty_cache(monkeypatch, tmp_path)
    session = smalti.InferenceSession(engine, device="cpu")
    session.run(None, {"x": [1, 1, 1]})
    assert session.run(None, {"x": [1, -2, 3]})[0].tolist() == expected
    assert not files_in(cache)


def test_pins_an_input(tmp_path: Path) -> None:
    source, engine = tmp_path / "m.onnx", tmp_path / "m.smalti"
    source.write_bytes(serialised("(float[n] x, int64[1] k) => (float[] y) { y = Tile(x, k) }"))
    with pytest.raises(smalti.InvalidInput, match='the value of input "k" decides a shape'):
        smalti.build_engine(source, engine, device="cpu")
    with pytest.raises(smalti.InvalidInput, match='no input "K"'):
        smalti.build_engine(source, engine, device="cpu", pin={"K": [2]})
    smalti.build_engine(source, engine, device="cpu", pin={"k": [2]}, samples=[{"x": [1]}])
    session = smalti.InferenceSession(engine.read_bytes(), device="cpu")
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [1, 2, 1, 2]


def test_builds_a_generators_engine(
    model: Path,  # noqa: F811
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    def tokens_of(generator: smalti.Generator) -> list[int | None]:
        (events,) = events_of(generator, generator.submit([1, 2, 3], GREEDY, max_tokens=8))
        return [it.token for it in events]

    sizes = {"context_length": 32, "cache_tokens": 64, "max_sequences": 2, "max_step_tokens": 4}
    with smalti.Generator(model, device="cpu", **sizes) as generator:
        expected = tokens_of(generator)
    smalti.build_engine(model, tmp_path / "g.smalti", device="cpu", generator=sizes)
    cache = empty_cache(monkeypatch, tmp_path)
    with smalti.Generator(tmp_path / "g.smalti", device="cpu") as generator:
        assert (generator.context_length, generator.statistics().pages_total) == (32, 4)
        assert tokens_of(generator) == expected
    assert not files_in(cache)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"generator": {"max_waiting": 1}}, "no size 'max_waiting'"),
        ({"generator": {"page_tokens": "a"}}, "page_tokens is 'a'"),
        ({"generator": {}, "max_error": 1}, "cannot go with generator"),
        ({"precision": "fp16", "max_error": 1}, "cannot go with precision"),
        ({"check": [{}]}, "check needs max_error"),
    ],
)
def test_building_refuses_what_it_would_ignore(given: dict, words: str) -> None:
    with pytest.raises(smalti.Error, match=words):
        smalti.build_engine("m.onnx", "m.smalti", **given)


SLOW_SAMPLE = """
import os, sys
import numpy as np
import smalti

class Slow:
    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        open("gate").read()
        return np.ones((2, 3), "f").__dlpack__(**options)

os.chdir(sys.argv[1])
smalti.build_engine("m.onnx", "m.smalti", device="cpu", samples=[{"a": Slow(), "b": [[0] * 3] * 2}])
print("done")
"""


def test_a_terminal_shows_a_timer_where_there_are_no_steps(tmp_path: Path) -> None:
    (tmp_path / "m.onnx").write_bytes(serialised(ADD))
    (gate := tmp_path / "gate").touch()
    shown = on_a_terminal(sys.executable, "-c", SLOW_SAMPLE, tmp_path, once_timed=hold_back(gate))
    assert shown.startswith(b"\rworking, ")
    assert shown.endswith(b"\r\x1b[Kdone\r\n")


# A signal's handler stops it, on the terminal's word or else after two seconds of the run.
ENDLESS = """
import os, signal, sys
sys.path.insert(0, {folder!r})
import smalti
from small_models import session_of
from tests.apps.server.test_warm_up import UNTIL_ZERO
options = smalti.SessionOptions()
{setting}
session = session_of(UNTIL_ZERO, sess_options=options)
signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
open({pid!r}, "w").write(str(os.getpid()))
signal.alarm({seconds})
session.run(None, {{"x": [1]}})
"""


@pytest.mark.parametrize(
    "setting", ["", "options.log_severity_level = 3", "smalti.set_default_logger_severity(3)"]
)
def test_a_terminal_shows_a_run_that_compiles_unless_logging_is_down(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, setting: str
) -> None:
    empty_cache(monkeypatch, tmp_path)
    pid, folder = tmp_path / "pid", str(Path(__file__).parent)
    seconds = 2 if setting else 120
    program = ENDLESS.format(folder=folder, setting=setting, pid=str(pid), seconds=seconds)
    shown = on_a_terminal(
        sys.executable,
        "-c",
        program,
        once_timed=lambda: os.kill(int(pid.read_text()), signal.SIGALRM),
    )
    assert shown == b"" if setting else TIMER.search(shown)
