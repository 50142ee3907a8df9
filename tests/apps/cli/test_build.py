"""What `smalti build` saves code for, and the progress that commands show."""

from pathlib import Path

import numpy as np
import pytest
from test_cli import BINARY, NEGATE, model, scratch, smalti  # noqa: F401
from test_quantize import write_samples

from tests.apps.server.test_warm_up import POSITIVES
from tests.apps.terminal import TIMER, hold_back, on_a_terminal

SUM = '(float[3] x, float[3] "past.sum") => (float[3] y, float[3] "present.sum") {\
    "present.sum" = Add(x, "past.sum")  y = Neg("present.sum") }'


def run_without_compiling(monkeypatch: pytest.MonkeyPatch, x: np.ndarray) -> np.ndarray:
    monkeypatch.setenv("SMALTI_CACHE_DIR", "cache")
    np.save("x.npy", x)
    assert smalti("run", "e.smalti", "-i", "x.npy", "-o", "out").stderr == ""
    assert not any(it.is_file() for it in Path("cache").rglob("*"))
    return np.load("out/y.npy")


def test_saves_the_code_that_samples_need(monkeypatch: pytest.MonkeyPatch) -> None:
    refusal = smalti("build", model(POSITIVES), "-o", "e.smalti", status=2).stderr
    assert 'depends on the shape of input "x"' in refusal and not Path("e.smalti").exists()
    write_samples("samples", [np.array([1, -1, 2, 5], "f4"), np.linspace(-1, 1, 40, dtype="f4")])
    assert smalti("build", model(POSITIVES), "--samples", "samples", "-o", "e.smalti").stderr == ""
    assert run_without_compiling(monkeypatch, np.array([3, -1, 4, 0, 5])).tolist() == [6, 8, 10]


MODE = """(float[4] x, int64 mode) => (float[] y) <int64 seven = {7}> { isSeven = Equal(mode, seven)
    y = If(isSeven) <then_branch = t () => (float[] a) { a = Unique(x) },
                     else_branch = e () => (float[] b) { b = Neg(x) }> }"""


def test_pins_an_input_that_decides_a_branch(monkeypatch: pytest.MonkeyPatch) -> None:
    refusal = smalti("build", model(MODE), "-o", "e.smalti", status=2).stderr
    assert 'the value of input "mode" decides' in refusal and not Path("e.smalti").exists()
    write_samples("samples", [np.array([5, 5, 1, 2], "f4"), np.array([4, 1, 1, 1], "f4")])
    smalti("build", model(MODE), "--pin", "mode=7", "--samples", "samples", "-o", "e.smalti")
    assert run_without_compiling(monkeypatch, np.array([3, 1, 3, 2])).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--pin 7", "write NAME=VALUE"),
        ("--pin Mode=7", 'no input "Mode"'),
        ("--pin mode=7 --pin mode=8", "twice"),
        ("--pin mode=0.5", "0.5"),
        ("--pin mode=7 --pin x=1,2", "x"),
    ],
)
def test_refuses_a_bad_pin(flags: str, complaint: str) -> None:
    done = smalti("build", model(MODE), *flags.split(), "-o", "e.smalti", status=2)
    assert complaint in done.stderr and not Path("e.smalti").exists()


def test_inspect_describes_an_engine_and_its_model() -> None:
    source = model(
        "(float[n,3] x, float[n,3] past, float k) => (float[n,3] y, float[n,3] next) {\
        next = Add(x, past)  y = Mul(next, k) }"
    )
    properties = 'producer_name: "maker", metadata_props: ["licence": "MIT"], ir_version'
    source.write_text(source.read_text().replace("ir_version", properties))
    Path("labels.txt").write_text("a\nb\nc\n")
    flags = (
        "--target sm_80,x86-64:2 --precision fp16 --shape x=1..4x3 --state past=next --pin k=0.5"
    )
    smalti("build", source, *flags.split(), "--labels", "labels.txt", "--compact", "-o", "e.smalti")
    lines = [" ".join(it.split()) for it in smalti("inspect", "e.smalti").stdout.splitlines()]
    assert lines[lines.index("") + 1 :] == [
        "producer maker",
        "graph model",
        "property licence=MIT",
        "engine format 2, saved by this build of Smalti 0.1.0, compact",
        "target sm_80:108",
        "target x86-64:2",
        "precision float16 on GPUs",
        "shape x=1..4x3",
        "labels 3",
        "state past=next",
        "pinned k=0.5",
    ]


def test_compare_takes_an_engine_with_states_and_segments() -> None:
    text = (
        "(float[3] x, float[3] s) => (int64[1,n] y, float[3] t) { y = NonZero(x)  t = Add(x, s) }"
    )
    smalti("build", model(text), "--state", "s=t", "-o", "e.smalti")
    assert "agrees with the reference" in smalti("compare", "e.smalti").stdout


def test_binds_states(monkeypatch: pytest.MonkeyPatch) -> None:
    smalti("build", model(SUM), "--state", "past.*=present.*", "-o", "e.smalti")
    assert run_without_compiling(monkeypatch, np.array([1, 2, 3])).tolist() == [-1, -2, -3]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--state past.sum", "write INPUT=OUTPUT"),
        ("--state past.sum=", "write INPUT=OUTPUT"),
        ("--state x=y --state x=z", "twice"),
        ("--state absent=y", "absent"),
        ("--context-length 64", "requires --generator"),
        ("--generator --shape x=3", "excludes"),
        ("--generator --page-tokens 3", "not a power of two"),
    ],
)
def test_refuses_wrong_flags(flags: str, complaint: str) -> None:
    done = smalti("build", model(SUM), "-o", "e.smalti", *flags.split(), status=2)
    assert complaint in done.stderr
    assert not Path("e.smalti").exists()


def test_a_terminal_shows_a_timer_where_there_are_no_steps() -> None:
    np.save("x.npy", np.ones((1, 3, 1), "f4"))
    words = BINARY, "run", model(NEGATE), "--device", "cpu", "-i", "x.npy"
    shown = on_a_terminal(*words, once_timed=hold_back(Path("x.npy")))
    assert b"\rworking, " in shown
    assert b"\r\x1b[Ky float32[1,3,1]: -1 -1 -1\r\n" in shown
    assert not TIMER.search(shown.rpartition(b"\r\x1b[K")[2])
