"""`smalti run` on many samples."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from PIL import Image
from test_build import SUM
from test_cli import BINARY, DEMO, HEADER, model, scratch, smalti  # noqa: F401
from test_quantize import write_samples

from models.benchmark.photos import measure
from tests.apps.terminal import hold_back, on_a_terminal

Line = dict[str, Any]
ROWS = "(float[n,k] x) => (float[n,k] y) { y = Neg(x) }"
SCALE = "(float[1,2] x, int64 by) => (float[1,2] y) { f = Cast<to = 1>(by)  y = Mul(x, f) }"
PAIR = "(float[n,2] a, float[n,2] b) => (float[n,2] y) { y = Sub(a, b) }"
LOOKUP = "(int64[n] x) => (float[n] y) <float[3] t = {10, 11, 12}> { y = Gather(t, x) }"
X = np.arange(46, dtype="f4").reshape(23, 1, 2)


def lines_of(text: str | bytes) -> list[Line]:
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def run(*words: object, status: int = 0) -> list[Line]:
    return lines_of(smalti("run", *words, status=status).stdout)


def ys(lines: list[Line]) -> list[Any]:
    return [line.get("outputs", {}).get("y") for line in lines]


def run_on_list(text: bytes, *words: object, status: int = 0) -> tuple[list[Line], str]:
    command = [BINARY, "run", *map(str, words), "--device=cpu"]
    done = subprocess.run(command, input=text, capture_output=True, check=False)
    assert done.returncode == status, done.stderr
    return lines_of(done.stdout.decode()), done.stderr.decode(errors="replace")


@pytest.mark.parametrize("flags", ["in", "-i in", "-i x=in", "in --batch 1", "in --batch 5"])
def test_takes_a_folder_in_the_order_of_its_numbers(flags: str) -> None:
    write_samples("in", X)
    for stray in [".DS_Store", "._0.npy", "notes.txt", "Thumbs.db"]:
        Path("in", stray).write_text("passed over")
    lines = run(model(ROWS), *flags.split())
    assert [(it["index"], it["sample"]) for it in lines] == [(k, f"in/{k}.npy") for k in range(23)]
    assert ys(lines) == (-X).tolist()


@pytest.mark.parametrize("start", [[], ["-i"]])
def test_takes_files_in_the_order_given(start: list[str]) -> None:
    write_samples("in", X)
    order = [5, 0, 5, 11]
    assert ys(run(model(ROWS), *start, *(f"in/{k}.npy" for k in order))) == (-X[order]).tolist()


def test_searches_folders_within_folders_once() -> None:
    Path("in/a/empty").mkdir(parents=True)
    write_samples("in/a/deep", X[:2])
    write_samples("in/b", X[2:3])
    Path("in/b/back").symlink_to("..")
    assert ys(run(model(ROWS), "in")) == (-X[:3]).tolist()


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\0", b"\n\n \n"])
def test_reads_a_list_however_it_was_saved(ending: bytes) -> None:
    names = [b"two words.npy", b"\"it's\\.npy", "é\x7f\x1b.npy".encode(), b"\xff.npy"] * 400
    for name, x in zip(names[:4], X, strict=False):
        np.save(os.fsdecode(name), x)
    lines, _ = run_on_list(b"\xef\xbb\xbf" + ending.join(names), model(ROWS), "-")
    assert [it["sample"] for it in lines] == [it.decode(errors="replace") for it in names]
    assert ys(lines) == (-X[:4]).tolist() * 400


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a.npy\n".encode("utf-16"), "is UTF-16"),
        ((DEMO / "sample.png").read_bytes(), "takes a list of names"),
        (b"\n", "names no sample"),
        (b"x" * 100_000, "is over 65536 bytes"),
    ],
    ids=range(4),
)
def test_says_what_is_wrong_with_a_list(text: bytes, complaint: str) -> None:
    lines, said = run_on_list(text, model(ROWS), "-", status=2)
    assert lines == [] and complaint in said


def test_answers_each_line_of_a_list_before_the_next_comes() -> None:
    write_samples("in", X[:3])
    command = ["timeout", "60", BINARY, "run", model(ROWS), "-", "--batch=1", "--device=cpu"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for k in range(3):
            os.write(process.stdin.fileno(), b"in/%d.npy\n" % k)
            assert ys(lines_of(process.stdout.readline())) == [(-X[k]).tolist()]
    assert process.returncode == 0


def test_reports_bad_files_and_goes_on() -> None:
    write_samples("in", X[:6])
    Path("in/1.npy").write_bytes(Path("in/1.npy").read_bytes()[:-1])
    np.save("in/3.npy", np.zeros((1, 2, 2), "f4"))
    done = smalti("run", model(ROWS), "absent.npy", "in", status=2)
    lines = lines_of(done.stdout)
    good = [None if k in (1, 3) else (-X[k]).tolist() for k in range(6)]
    assert ys(lines) == [None, *good]
    causes = {0: "No such file", 2: "cut short", 4: "has shape [1,2,2]"}
    for (k, cause), said in zip(causes.items(), done.stderr.splitlines(), strict=False):
        assert cause in lines[k]["error"]
        assert cause in said and said.startswith(f"smalti: {lines[k]['sample']}: ")
    assert done.stderr.endswith("smalti: 3 of 7 samples failed\n")


def test_blames_only_the_sample_that_spoils_a_batch() -> None:
    write_samples("in", np.array([[0], [1], [7], [2]]))
    assert ys(run(model(LOOKUP), "in", "--batch", 4, status=2)) == [[10], [11], None, [12]]


def test_joins_only_samples_that_fit_together() -> None:
    shapes = [(1, 2), (3, 2), (1, 3), (0, 3), (2, 3), (9, 3), (1, 2), (1, 2)]
    arrays = [np.random.default_rng(k).random(it, "f4") for k, it in enumerate(shapes)]
    write_samples("in", arrays)
    for y, x in zip(ys(run(model(ROWS), "in", "--batch", 4)), arrays, strict=True):
        np.testing.assert_array_equal(np.array(y, "f4").reshape(x.shape), -x)


def test_batches_by_default() -> None:
    """The tuner's log shows the sizes that ran."""
    weights = ",".join(["1"] * 2 * 48)
    gemm = f"(float[n,2] x) => (float[n,48] y) <float[2,48] w = {{{weights}}}> {{y = MatMul(x, w)}}"
    write_samples("in", X[:16])
    for flags, rows in [([], 8), (["--batch", 16], 16), (["--shape", "x=1..6x2"], 6)]:
        lines = run(model(gemm), "in", "--tune-log", "log", *flags)
        assert [y[0][0] for y in ys(lines)] == X[:16].sum((1, 2)).tolist()
        assert f"M={rows} " in Path("log").read_text()


def test_an_engine_compiles_nothing_for_a_batch(monkeypatch: pytest.MonkeyPatch) -> None:
    write_samples("in", X[:11])
    smalti("build", model(ROWS), "--samples=in", "-o", "samples.smalti")
    smalti("build", model(ROWS), "--shape=x=1..4x2", "-o", "ranges.smalti")
    monkeypatch.setenv("SMALTI_CACHE_DIR", "cache")
    for engine in ["samples.smalti", "ranges.smalti"]:
        assert ys(run(engine, "in")) == (-X[:11]).tolist()
    assert not any(it.is_file() for it in Path("cache").rglob("*"))


def test_never_batches_rows_that_depend_on_each_other() -> None:
    write_samples("in", X[:4])
    across = model("(float[n,2] x) => (float[n,2] y) { y = Softmax<axis = 0>(x) }")
    assert ys(run(across, "in")) == [[[1, 1]]] * 4
    assert "prove the rows independent" in smalti("run", across, "in", "--batch=2", status=2).stderr


def test_stacks_outputs_and_says_which_row_is_whose() -> None:
    write_samples("in", X[:11])
    Path("in/2.npy").write_text("damaged")
    np.save("in/4.npy", np.zeros((1, 3), "f4"))
    both = "(float[n,k] x) => (float[n,k] y, float[k,n] t) { y = Neg(x)  t = Transpose(x) }"
    done = smalti("run", model(both), "in", "-o", "out", status=2)
    assert done.stdout == "out/y.npy: [9,2]\nout/t.npy: [9,2,1]\nout/samples.jsonl: 11 samples\n"
    assert 'in/4.npy: output "y" is float32[1,3], and cannot be stacked' in done.stderr
    kept = np.delete(X[:11], [2, 4], 0)
    np.testing.assert_array_equal(np.load("out/y.npy"), -kept[:, 0], strict=True)
    np.testing.assert_array_equal(np.load("out/t.npy"), kept.transpose(0, 2, 1), strict=True)
    rows = [it.get("row") for it in lines_of(Path("out/samples.jsonl").read_text())]
    assert rows == [0, 1, None, 2, None, 3, 4, 5, 6, 7, 8]


def test_writes_every_kind_of_value_exactly() -> None:
    kinds = """(double[5] x, int64 i) => (float[5] f, double[5] d, int64 j, bool[5] b, string s,
        bfloat16[5] h, seq(int64) q) { f = Cast<to = 1>(x)  d = Identity(x)  j = Identity(i)
        b = IsNaN(x)  s = Cast<to = 8>(i)  h = Cast<to = 16>(x)  q = SequenceConstruct(i, i) }"""
    np.save("x.npy", [np.nan, np.inf, -np.inf, 1 / 3, 0.1])
    big, special = 2**63 - 1, ["NaN", "Infinity", "-Infinity"]
    words = model(kinds), "x.npy", "-i", f"i={big}"
    assert run(*words)[0]["outputs"] == {
        "f": [*special, 0.33333334, 0.1],
        "d": [*special, 1 / 3, 0.1],
        "j": big,
        "b": [True, False, False, False, False],
        "s": str(big),
        "h": [*special, 0.33398438, 0.100097656],
        "q": [big, big],
    }
    smalti("run", *words, "-o", "out")
    assert np.load("out/j.npy").tolist() == [big]
    assert np.load("out/h.npy")[0, 3] == np.float32(0.33398438)
    assert lines_of(Path("out/samples.jsonl").read_text())[0]["outputs"].keys() == {"s", "q"}


@pytest.mark.parametrize("output", ["out", "out/results.jsonl"])
def test_a_job_that_is_killed_or_wholly_fails_leaves_the_earlier_results(output: str) -> None:
    write_samples("in", X[:3])
    Path("out").mkdir()
    words = "run", model(ROWS), "-o", output
    smalti(*words, "in")
    before = {it: it.read_bytes() for it in Path("out").iterdir()}
    assert any(it.count(b'"sample"') == 3 for it in before.values())
    command = [BINARY, *words, "-", "--batch=1", "--device=cpu"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"in/2.npy\nabsent\n")
        assert b"absent" in process.stderr.readline()
        process.kill()
    smalti(*words, "absent", status=2)
    assert {it: it.read_bytes() for it in Path("out").iterdir()} == before


def test_never_replaces_a_sample() -> None:
    write_samples("in", X[:2])
    np.save("in/y.npy", X[2])
    assert "in/y.npy is an input" in smalti("run", model(ROWS), "in", "-o", "in", status=2).stderr
    np.testing.assert_array_equal(np.load("in/y.npy"), X[2])
    assert len(list(Path("in").iterdir())) == 3


def test_a_sample_of_several_inputs_is_a_folder() -> None:
    for k in range(3):
        Path(f"in/{k}").mkdir(parents=True)
        np.save(f"in/{k}/a.npy", X[k] * 3)
        np.save(f"in/{k}/b.npy", X[k])
    assert ys(run(model(PAIR), "in", "in/1")) == (2 * X[[0, 1, 2, 1]]).tolist()
    assert ys(run(model(PAIR), "in", "-i", "b=0,1")) == (3 * X[:3] - [0, 1]).tolist()
    assert ys(run(model(PAIR), "-i", "in")) == (2 * X[:3]).tolist()
    assert ys(run(model(PAIR), "-i", "in", "-i", "0,1")) == (3 * X[:3] - [0, 1]).tolist()
    assert ys(run(model(PAIR), "-i", "0,1", "-i", "in")) == ([0, 1] - X[:3]).tolist()
    Path("in/1/b.npy").unlink()
    assert "in/1 has no b.npy" in run(model(PAIR), "in", status=2)[1]["error"]


def test_state_goes_from_sample_to_sample_and_past_a_bad_one() -> None:
    chunks = np.arange(36, dtype="f4").reshape(12, 3)
    write_samples("in", chunks)
    np.save("in/5.npy", np.ones(4, "f4"))
    sums = (-np.delete(chunks, 5, 0).cumsum(0)).tolist()
    state = "--state", "past.*=present.*"
    assert ys(run(model(SUM), "in", *state, status=2)) == [*sums[:5], None, *sums[5:]]
    smalti("build", model(SUM), *state, "-o", "e.smalti")
    assert ys(run("e.smalti", "in", status=2))[-1] == sums[-1]


@pytest.mark.parametrize(
    ("port", "literal", "printed"),
    [
        ("int64", "16000", "int64[]: 16000"),
        ("int32[1,1]", "-1e3", "int32[1,1]: -1000"),
        ("float[n]", "0.1,16777217,inf", "float32[3]: 0.1 1.677722e+07 inf"),
        ("float[2,1]", "1,2", "float32[2,1]: 1 2"),
        ("bool[1]", "True", "bool[1]: 1"),
    ],
)
def test_takes_a_literal(port: str, literal: str, printed: str) -> None:
    identity = model(f"({port} x) => ({port} y) {{ y = Identity(x) }}")
    assert smalti("run", identity, "-i", f"x={literal}").stdout == f"y {printed}\n"


@pytest.mark.parametrize(
    ("graph", "flags", "complaint"),
    [
        (SCALE, "in -i by=0.5", 'input "by" cannot be 0.5'),
        (SCALE, "in -i by=9223372036854775808", "would change"),
        (SCALE, "in -i by=1,2", "it is int64[], and 2 numbers are given"),
        (SCALE, "-i x=1 -i by=1", "it is float32[1,2], and one number is given"),
        (SCALE, "-i x=in", 'input "by" int64[] is missing: give it with -i by=VALUE'),
        (SCALE, "in -i x=1,2 -i by=1", "no input of the model is left for in"),
        (PAIR, "-i a=in -i b=in", "put each sample in a folder of its own"),
        (ROWS, "empty", "empty has no .npy"),
        (ROWS, "- -", "given twice"),
        (ROWS, "in --mean 1", "apply to images"),
        (ROWS, "in -o all.npy", "go to a folder, or to FILE.jsonl"),
        (ROWS, "in -o absent/r.jsonl", "cannot write"),
        (ROWS, "in --batch 5 --shape x=1..4x2", "takes at most 4 rows"),
        (ROWS, "-i in/0.npy --batch 2", "--batch is for samples"),
        (ROWS, "-i in/0.npy -o r.jsonl", "-o r.jsonl is for samples"),
        (ROWS, f"in --labels {DEMO}/labels.txt", "no output has that many classes"),
    ],
)
def test_refuses_wrong_flags(graph: str, flags: str, complaint: str) -> None:
    write_samples("in", X[:2])
    Path("empty").mkdir()
    done = smalti("run", model(graph), *shlex.split(flags), status=2)
    assert complaint in done.stderr and done.stdout == ""


def test_classifies_images_as_single_runs_do_and_names_a_format_that_it_lacks() -> None:
    Path("in").mkdir()
    star = Image.open(DEMO / "sample.png").convert("RGB")
    star.resize((301, 288)).save("in/a.JPG", quality=95)
    star.save("in/b.gif")
    star.save("in/c.png")
    lines = run(DEMO / "shapes.onnx", "in", "--labels", DEMO / "labels.txt", status=3)
    assert "but not GIF" in lines[1]["error"]
    for line in lines[::2]:
        smalti("run", DEMO / "shapes.onnx", "-i", line["sample"], "-o", ".")
        alone, top = np.load("probabilities.npy")[0], line["top"]["probabilities"]
        assert top[0]["label"] == "star"
        assert [it["class"] for it in top] == np.argsort(-alone)[:5].tolist()
        assert top[0]["probability"] == pytest.approx(alone.max(), rel=1e-5)


def test_a_photo_with_the_inputs_name_hides_no_others() -> None:
    names = ["in/image.png", "in/trip/image.png", "in/trip/other.png", "in/whole/image.png"]
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes((DEMO / "sample.png").read_bytes())
    assert [it["sample"] for it in run(DEMO / "shapes.onnx", "in")] == [*names[:3], "in/whole"]


def test_an_engine_keeps_its_labels() -> None:
    Path("names.txt").write_bytes('\ufeff"één"\r\n\r\nthree\r\n\r\n'.encode())
    Path("others.txt").write_text("a\nb\nc\n")
    smalti("build", model(ROWS), "--shape=x=1..8x3", "--labels=names.txt", "-o", "first.smalti")
    smalti("build", "first.smalti", "-o", "e.smalti")
    Path("names.txt").unlink()
    write_samples("in", [[[1, 2, 3]], [[3, 2, 1], [np.nan, 0, 0]]])

    def names(classes: list[Line]) -> list[str]:
        return [it["label"] for it in classes]

    one, two = (it["top"]["y"] for it in run("e.smalti", "in"))
    assert names(one) == ['"één"', "", "three"]
    assert list(map(names, two)) == [["three", "", '"één"'], []]
    assert '%  "één"' in smalti("run", "e.smalti", "-i", "in/0.npy").stdout
    assert names(run("e.smalti", "in", "--labels", "others.txt")[0]["top"]["y"]) == ["a", "b", "c"]
    wrong = smalti("build", DEMO / "shapes.onnx", "--labels=others.txt", "-ow.smalti", status=2)
    assert "has 3 lines" in wrong.stderr and not Path("w.smalti").exists()


def test_a_terminal_shows_how_many_are_done() -> None:
    write_samples("in", X[:3])
    words = BINARY, "run", model(ROWS), "--device", "cpu", "--batch=1", "in", "-o", "out"
    smalti(*words[1:])  # So that nothing is compiled
    shown = on_a_terminal(*words, once_timed=hold_back(Path("in/2.npy")))
    assert b"] 2/3, " in shown and b"\r\x1b[Kout/y.npy: [3,2]" in shown


def test_reads_samples_while_an_earlier_one_is_awaited() -> None:
    write_samples("in", X[:2])
    first, second = hold_back(Path("in/0.npy")), hold_back(Path("in/1.npy"))
    command = ["timeout", "60", BINARY, "run", model(ROWS), "in", "--threads=2", "--device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        second()  # Which returns only once the file has been opened
        first()
        assert ys(lines_of(process.stdout.read())) == (-X[:2]).tolist()


@pytest.mark.skipif("SMALTI_BINARY" in os.environ, reason="a sanitizer holds on to freed memory")
def test_memory_does_not_grow_with_the_samples() -> None:
    """Their inputs would take 200 MB in all, and so would their outputs."""
    np.save("x.npy", np.ones((1, 25_000), "f4"))
    words = BINARY, "run", model(ROWS), "--device=cpu", "--threads=2", "-o", "out"
    peaks = [measure(*words, *["x.npy"] * n, cache=Path("cache")) for n in (8, 400, 2400)]
    assert 0 < peaks[2].peak_bytes < max(it.peak_bytes for it in peaks[:2]) + 20e6
    assert np.load("out/y.npy", mmap_mode="r").shape == (2400, 25_000)


def test_a_job_may_be_repeated_with_its_results_among_its_samples() -> None:
    write_samples("in", list(X[:3]))
    for _ in range(2):
        smalti("run", model(ROWS), "in", "-o", "in/out")
        np.testing.assert_array_equal(np.load("in/out/y.npy"), -X[:3, 0])
    assert "standard output" in smalti("run", model(ROWS), "in", "-o", "-", status=2).stderr
