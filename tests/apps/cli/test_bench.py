"""What `smalti bench` says about its inputs, and its figures for load and memory."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from test_build import SUM
from test_cli import NEGATE, model, scratch, smalti  # noqa: F401

TEXT = """(int64[batch,length] input_ids, int64[batch,length] mask, float scale)
    => (float[batch,length] y) {
    m = Mul(input_ids, mask)  f = Cast<to = 1>(m)  y = Mul(f, scale) }"""
BRANCHES = """y = If(c) <then_branch = a () => (float[4] p) { p = Exp(x) },
    else_branch = b () => (float[4] q) { q = Neg(x) }> }"""
BY_RATE = "(float[4] x, int64 sr) => (float[4] y) <int64 k = {16000}> { c = Equal(sr, k)" + BRANCHES
BY_SIZE = "(float[n] x) => (float[] y) <int64 k = {1}> { n = Size(x)  c = Equal(n, k)"
LOOP = """(float[4] x, int64 trips) => (float[4] y) { y = Loop(trips, "", x) <body = b (int64 i,
    bool c, float[4] p) => (bool d, float[4] q) { d = Identity(c)  q = Sin(p) }> }"""
UNTIL = """(float x, float unused) => (float y, float z) <bool t = {1}, float k = {9}> {
    y, z = Loop("", t, k, x) <body = b (int64 i, bool c, float p, float r) => (bool d, float q,
    float s) { d = Less(p, k)  q = Identity(r)  s = Add(r, k) }> }"""


def bench(*words: object) -> dict[str, Any]:
    return json.loads(smalti("bench", *words, "--json", "--seconds=0.05").stdout)


def test_prints_the_shapes_and_values_that_it_made_up() -> None:
    printed = smalti("bench", model(TEXT), "--seconds=0", "-i", "scale=0.5").stdout.splitlines()
    assert printed[1:4] == [
        "input     input_ids int64[1,128], made up: random numbers below 100, "
        "with batch=1, length=128",
        "input     mask int64[1,128], made up: all 1, with batch=1, length=128",
        "input     scale float32[], given as 0.5",
    ]
    np.save("ids.npy", np.ones((2, 7), "i8"))
    ids, mask, scale = bench(model(TEXT), "-i", "ids.npy")["inputs"]
    assert (ids["made_up"], ids["source"]) == (False, "ids.npy")
    assert (mask["made_up"], mask["shape"], mask["made_up_sizes"]) == (True, [2, 7], [])
    assert (scale["type"], scale["source"]) == ("float32", "normally distributed")


def test_a_failure_tells_what_was_made_up() -> None:
    lookup = "(int64[n,k] ids) => (float[n,k] y) <float[2] t = {1, 2}> { y = Gather(t, ids) }"
    complaint = smalti("bench", model(lookup), status=2).stderr
    assert "out of range" in complaint and "with input ids int64[1,128], made up: " in complaint


def test_lists_an_engines_states() -> None:
    smalti("build", model(SUM), "--state", "past.*=present.*", "-o", "e.smalti")
    assert bench("e.smalti")["states"] == ["past.sum float32[3]"]


@pytest.mark.parametrize(("graph", "name"), [(BY_RATE, "sr"), (LOOP, "trips"), (UNTIL, "x")])
def test_asks_for_an_input_that_decides_what_runs(graph: str, name: str) -> None:
    for command in ["bench"], ["inspect", "--profile"]:
        done = smalti(*command, model(graph), status=2)
        assert done.stderr.endswith(f": give -i {name}=VALUE\n") and done.stdout == ""
    assert bench(model(graph), "-i", f"{name}=3")["median_ms"] > 0


def test_times_the_branch_that_is_asked_for() -> None:
    for rate, node in [(16000, 'Exp "p"'), (8000, 'Neg "q"')]:
        kernels = bench(model(BY_RATE), "-i", f"sr={rate}", "--profile")["profile"]
        assert node in [it for kernel in kernels for it in kernel["nodes"]]


def test_needs_no_values_for_a_branch_on_a_size() -> None:
    assert bench(model(BY_SIZE + BRANCHES.replace("[4]", "[n]")))["inputs"][0]["made_up"]


@pytest.mark.parametrize("callers", [1, 3])
def test_measures_throughput(callers: int) -> None:
    figures = bench(
        model(NEGATE), "--threads=1", "--concurrency", callers, "--warm-up", callers - 1
    )
    assert (figures["concurrency"], figures["warm_up_runs"]) == (callers, callers - 1)
    assert 0 < figures["latency_ms"] <= figures["latency_p99_ms"] and figures["first_ms"] > 0
    # Half the runs take at least the median, and each caller makes one at a time.
    assert 0 < figures["runs_per_s"] * figures["latency_ms"] / 1e3 <= 2 * callers


def test_memory_counts_every_callers_tensors() -> None:
    large = model(NEGATE), "--shape=x=1x3x2000000"  # 48 MB of inputs and outputs
    one, five = bench(*large), bench(*large, "--concurrency=5")
    assert 48e6 < one["resident_bytes"] <= one["peak_resident_bytes"]
    assert five["peak_resident_bytes"] > one["resident_bytes"] + 4 * 48e6


def test_the_profile_and_the_page_have_the_data_dependencies() -> None:
    diamond = model("""(float[64,64] x) => (float[64,64] y) { a = MatMul(x, x)
        b = MatMul(a, x)  c = MatMul(x, b)  y = MatMul(c, a) }""")
    assert [it["reads"] for it in bench(diamond, "--profile")["profile"]] == [[], [0], [1], [0, 2]]
    for flag, is_timed in [("--plan", False), ("--profile", True)]:
        smalti("inspect", diamond, flag, "-o", "plan.html")
        page = Path("plan.html").read_text()
        assert (page.count("<path "), page.count('class="time"')) == (4, 4 * is_timed)
    assert "GFLOP/s" in smalti("inspect", diamond, "--profile").stdout
    assert "inspect --profile" in smalti("bench", diamond, "-o", "plan.html", status=2).stderr
