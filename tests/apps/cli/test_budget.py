"""--max-error, on the CPU and on an emulated H100."""

import itertools
import platform
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from test_cli import BINARY, BUILD, call, scratch, smalti  # noqa: F401
from test_quantize import in_onnx_runtime, save_with_functions, write_samples

from models.reference import relative_l2
from tests.apps.terminal import hold_back, on_a_terminal

EMULATED = BUILD / "bin/smalti_emulated"
H100 = ("--device", "sm_90a")
CHAIN = """(float[32,64] x) => (float[32,64] y) {
    a = MatMul(x, A)  r = Relu(a)  b = MatMul(r, B)  c = MatMul(b, C)  t = Tanh(c)
    y = Gemm<beta = 0.5, alpha = 2.0, transB = 1>(t, D, bias) }"""


@pytest.fixture
def random() -> np.random.Generator:
    return np.random.default_rng(0)


def save(graph: str, opset: int = 17, dtype: str = "f4", **weights: np.ndarray) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> m {graph}')
    for name, weight in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(dtype), name))
    onnx.save(model, "model.onnx")


@pytest.fixture
def fresh(random: np.random.Generator) -> np.ndarray:
    """Writes a model and its samples, and gives another input.

    "b" puts large equal terms in both halves of its result and "c" subtracts the halves, so the
    rounding of either is magnified.
    """
    a, b, c, d, common = random.normal(0, 1 / 8, (5, 64, 64))
    b += 30 * np.tile(common[:, :32], 2)
    save(CHAIN, A=a, B=b, C=np.vstack([c[:32], -c[:32]]), D=d, bias=random.normal(size=64))
    inputs = random.normal(size=(9, 32, 64)).astype("f4")
    write_samples("samples", inputs[1:])
    np.save("fresh.npy", inputs[0])
    return inputs[0]


def budget(error: object, output: str) -> list[object]:
    return ["model.onnx", "--samples", "samples", "--max-error", error, "-o", output]


def reported(report: str) -> float:
    return float(re.findall(r"L2 error (\S+),", report)[0])


def precisions(report: str) -> dict[str, str]:
    """The most sensitive first."""
    return dict(re.findall(r'"(\w+)", now in (\w+)', report))


def emulated_error(engine: str, *flags: str) -> float:
    run = call(EMULATED, "run", engine, *H100, *flags, "-i", "fresh.npy", "-o", "out")
    assert "compiling afresh:" not in run.stderr  # Though the emulator takes no saved cubin
    return relative_l2(np.load("out/y.npy"), in_onnx_runtime("model.onnx", np.load("fresh.npy")))


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.03), ("fp8", 0.08), ("int4", 0.15)])
def test_the_promise_holds_in_another_runtime(fresh: np.ndarray, kind: str, error: float) -> None:
    report = smalti("quantize", *budget(error, "q.onnx"), "--to", kind).stdout
    assert f"chose 2 nodes in {kind}, 2 in fp32" in report
    assert list(precisions(report).values()) == ["fp32", "fp32", kind, kind]
    assert precisions(report) == {"a": kind, "b": "fp32", "c": "fp32", "y": kind}
    onnx.checker.check_model("q.onnx", full_check=True)
    actual = relative_l2(*(in_onnx_runtime(path, fresh) for path in ("q.onnx", "model.onnx")))
    assert actual <= error
    assert actual == pytest.approx(reported(report), rel=0.15)


@pytest.mark.parametrize(("dtype", "kind", "opset"), [("f4", "float", 11), ("f2", "float16", 19)])
def test_convolutions_residuals_and_rows_of_zeros(
    random: np.random.Generator, dtype: str, kind: str, opset: int
) -> None:
    graph = f"""({kind}[2,8,4,4] x) => ({kind}[2,16] y) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, C)  r = Add(c, x)  f = Flatten(r)  y = MatMul(f, A) }}"""
    save(
        graph, opset, dtype, C=random.normal(0, 0.1, (8, 8, 3, 3)), A=random.normal(size=(128, 16))
    )
    inputs = random.uniform(-1, 1, (17, 2, 8, 4, 4)).astype(dtype)
    inputs[:, 0] = 0
    write_samples("samples", inputs[1:9])
    write_samples("others", inputs[9:])
    report = smalti("quantize", *budget(0.1, "q.onnx"), "--to", "int8", "--check", "others").stdout
    assert "searching on 8 samples and judging on 8 others" in report
    assert "16 samples can miss a kind of input that is under 17% of all" in report
    each = [float(it) for it in re.findall(r"  (\S+)  \w+ \"\w\", now in int8", report)]
    assert np.hypot(*each) == pytest.approx(reported(report), rel=0.25)
    np.save("fresh.npy", inputs[0])
    smalti("run", "q.onnx", "-i", "fresh.npy", "-o", "out")
    assert not np.load("out/y.npy")[0].any()
    assert 0 < relative_l2(np.load("out/y.npy"), in_onnx_runtime("model.onnx", inputs[0])) < 0.02


@pytest.mark.usefixtures("fresh")
def test_a_gpu_engine_keeps_a_mix_of_fp16_and_fp32() -> None:
    report = call(EMULATED, "build", *budget(0.002, "e.smalti"), *H100).stdout
    assert precisions(report) == {"a": "fp16", "b": "fp32", "c": "fp32", "y": "fp16"}
    assert set(list(precisions(report))[:2]) == {"b", "c"}
    assert all(f"4 nodes in {kind}" in report for kind in ("fp32", "fp16", "tf32", "int8", "fp8"))
    assert emulated_error("e.smalti") == pytest.approx(reported(report), rel=0.15)
    assert reported(report) < 0.002 < emulated_error("model.onnx", "--precision", "fp16")


@pytest.fixture
def loud(random: np.random.Generator) -> None:
    """Writes a model in which "b" overflows fp16, its samples, and another input."""
    graph = """(float[16,128] x) => (float[16,128] y) {
        a = MatMul(x, A)  r = Relu(a)  b = MatMul(r, B)  y = LayerNormalization(b, G) }"""
    a, b = random.normal(size=(2, 128, 128))
    save(graph, A=10 * a, B=300 * b, G=np.ones(128))
    inputs = random.normal(size=(9, 16, 128)).astype("f4")
    write_samples("samples", inputs[1:])
    np.save("fresh.npy", inputs[0])


@pytest.mark.usefixtures("loud")
def test_a_gpu_engine_keeps_int8_beside_bf16() -> None:
    report = call(EMULATED, "build", *budget(0.03, "e.smalti"), *H100, "--target", "sm_90a").stdout
    assert "chose 2 nodes in int8, the rest in bf16" in report
    assert emulated_error("e.smalti") == pytest.approx(reported(report), rel=0.15)


@pytest.mark.usefixtures("loud")
def test_what_would_overflow_fp16_stays_wide_when_it_is_quantized() -> None:
    words = [*budget(0.03, "q.onnx"), "--to", "int8", "--precision", "fp16"]
    done = call(EMULATED, "quantize", *words, *H100)
    assert "chose 2 nodes in int8, the rest in fp16" in done.stdout
    assert 'MatMul "b": reaches' in done.stderr
    error = emulated_error("q.onnx", "--precision", "fp16", "--samples", "samples")
    assert error == pytest.approx(reported(done.stdout), rel=0.15)


@pytest.mark.usefixtures("fresh")
def test_the_error_includes_that_of_the_precision() -> None:
    words = [*budget(0.005, "q.onnx"), "--to", "int8", "--precision", "fp16"]
    refusal = call(EMULATED, "quantize", *words, *H100, status=3).stderr
    assert "cannot be met on emulated sm_90a: the nearest mix, 4 nodes in fp16, gives" in refusal
    assert "needs a GPU" in smalti("quantize", *words, status=3).stderr
    assert not Path("q.onnx").exists()


def test_a_model_with_control_flow(random: np.random.Generator) -> None:
    graph = """(float[8,32] x) => (float[8,32] y) {
        a = MatMul(x, A)  s = ReduceSum<keepdims = 0>(x)  z = Sub(s, s)  p = Greater(s, z)
        b = If<then_branch = t () => (float[8,32] u) { u = MatMul(a, B) },
               else_branch = e () => (float[8,32] v) { v = Neg(a) }>(p)
        y = MatMul(b, C) }"""
    save(graph, **dict(zip("ABC", random.normal(size=(3, 32, 32)), strict=True)))
    inputs = random.normal(size=(9, 8, 32)).astype("f4")
    write_samples("samples", inputs[1:])
    report = smalti("quantize", *budget(0.03, "q.onnx"), "--to", "int8").stdout
    assert precisions(report) == {"a": "int8", "y": "int8"}
    actual = relative_l2(*(in_onnx_runtime(path, inputs[0]) for path in ("q.onnx", "model.onnx")))
    assert actual == pytest.approx(reported(report), rel=0.2)
    assert "2 nodes in int8" in smalti("build", *budget(0.03, "e.smalti")).stdout


@pytest.mark.usefixtures("fresh")
def test_a_named_cpu_target_and_tuning_afterwards() -> None:
    target = "x86-64" if platform.machine() == "x86_64" else "aarch64"
    report = smalti("build", *budget(1, "e.smalti"), "--target", target).stdout
    smalti("build", "e.smalti", "--tune", "-o", "tuned.smalti")
    expected = in_onnx_runtime("model.onnx", np.load("fresh.npy"))
    for engine in ("e.smalti", "tuned.smalti"):
        assert not smalti("run", engine, "-i", "fresh.npy", "-o", "out").stderr
        error = relative_l2(np.load("out/y.npy"), expected)
        assert error == pytest.approx(reported(report), rel=0.15, abs=1e-4)


@pytest.mark.parametrize(("wide", "spared"), [("first", 1), ("inner", 2)])
def test_a_wide_node_may_be_a_call_or_in_a_function(
    random: np.random.Generator, wide: str, spared: int
) -> None:
    save_with_functions()
    write_samples("samples", random.normal(size=(8, 8, 32)))
    report = smalti("quantize", *budget(0.1, "q.onnx"), "--to", "int8", "--wide", wide).stdout
    assert re.search(rf"chose {3 - spared} nodes? in int8, {spared} in fp32", report)


def test_a_node_in_a_function_can_be_spared_from_fp16(random: np.random.Generator) -> None:
    save_with_functions()
    inputs = random.normal(size=(9, 8, 32)).astype("f4")
    write_samples("samples", inputs[1:])
    np.save("fresh.npy", inputs[0])
    report = call(EMULATED, "build", *budget(0.0005, "e.smalti"), *H100).stdout
    assert re.search(r"chose \d nodes? in fp16, \d in fp32", report)
    assert emulated_error("e.smalti") == pytest.approx(reported(report), rel=0.2)


@pytest.mark.usefixtures("fresh")
def test_an_overflow_among_those_set_aside_names_its_sample() -> None:
    np.save("samples/3.npy", 1e6 * np.load("samples/3.npy"))
    report = call(EMULATED, "build", *budget(0.001, "e.smalti"), *H100).stdout
    assert "not fp16: sample 4 of 8: a number overflows float16" in report


@pytest.mark.parametrize("bad", ["weight", "sample"])
def test_what_cannot_be_quantized_is_still_built(random: np.random.Generator, bad: str) -> None:
    weight, inputs = random.normal(size=(32, 32)), random.normal(size=(8, 8, 32))
    (weight if bad == "weight" else inputs).flat[0] = np.inf
    save("(float[8,32] x) => (float[8,32] y) { a = MatMul(x, A)  y = Tanh(a) }", A=weight)
    write_samples("samples", inputs)
    report = smalti("build", *budget(0.1, "e.smalti")).stdout
    assert re.search(rf"not int8: .*{bad}.*not finite", report)
    assert "chose 1 node in fp32" in report


def test_a_model_with_nothing_to_narrow_is_built_as_it_is(random: np.random.Generator) -> None:
    save("(float[4] x) => (float[4] y) { y = Tanh(x) }")
    write_samples("samples", random.normal(size=(8, 4)))
    report = smalti("build", *budget(0.1, "e.smalti")).stdout
    assert "chose everything in fp32" in report
    assert "not int8: outside its subgraphs it has no MatMul" in report
    assert "y float32[4]" in smalti("run", "e.smalti", "-i", "samples/0.npy").stdout


@pytest.mark.usefixtures("fresh")
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["model.onnx", "--max-error", 0.1, "-o", "e.smalti"], 2, "--max-error requires --samples"),
        (["model.onnx", "--check", "samples", "-o", "e.smalti"], 2, "--check requires --max-error"),
        (budget("nan", "e.smalti"), 2, "--max-error"),
        (budget(0, "e.smalti"), 2, "--max-error"),
        (budget(-0.1, "e.smalti"), 2, "--max-error"),
        (budget("1%", "e.smalti"), 2, "--max-error"),
        (budget(1e-8, "e.smalti"), 3, "cannot be met"),
        (budget(0.1, "e.onnx"), 2, "must end in .smalti"),
        (budget(0.1, "absent/e.smalti"), 2, "absent/e.smalti"),
        ([*budget(0.1, "e.smalti"), "--precision", "fp16"], 2, "--precision excludes --max-error"),
        ([*budget(0.1, "e.smalti"), "--tune"], 2, "--tune excludes --max-error"),
        ([*budget(0.1, "e.smalti"), "--target", "sm_90a"], 3, "build on a machine that has it"),
        ([*budget(0.1, "e.smalti"), "--target", "native,sm_80"], 2, "takes one --target"),
        ([*budget(0.1, "e.smalti"), "--check", "samples"], 2, "4 other inputs to check"),
    ],
)
def test_what_cannot_be_promised_is_refused(words: list[object], status: int, message: str) -> None:
    before = set(Path().iterdir())
    assert message in smalti("build", *words, status=status).stderr
    assert set(Path().iterdir()) == before


def steps_shown_by(*words: object) -> bytes:
    """It waits for a sample until progress appears, and from then on every step is shown."""
    return on_a_terminal(*words, once_timed=hold_back(min(Path("samples").rglob("*.npy"))))


@pytest.mark.usefixtures("fresh")
def test_a_terminal_shows_progress() -> None:
    words = ["--device", "cpu", "--to", "int8", *budget(1, "q.onnx")]
    shown = steps_shown_by(BINARY, "quantize", *words)
    assert b"trying mix 2, with int8 [###" in shown
    assert b"finding the nodes that are sensitive to int8 [###" in shown


@pytest.mark.usefixtures("fresh")
def test_int8_and_fp8_share_one_calibration() -> None:
    shown = steps_shown_by(EMULATED, "build", *H100, *budget(1, "e.smalti"))
    assert b"4 nodes in int8" in shown
    assert b"4 nodes in fp8" in shown
    steps = re.findall(rb"calibrating \[[# ]*\] (\d)/4", shown)  # The timer draws some again
    assert [step for step, _ in itertools.groupby(steps)] == [b"1", b"2", b"3"]
