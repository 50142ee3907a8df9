"""libsmalti-runtime gives libsmalti's bits, or else names the command that makes it able to."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.apps.cli.test_cli import BINARY, BUILD, DEMO, HEADER, ROOT, call, model, scratch, smalti  # noqa: F401

LIBRARY = BUILD / "lib/libsmalti-runtime.so"
RANDOM = np.random.default_rng(0)
LAYER = "(float[b,n,96] x) => (float[b,n,96] y) { p = MatMul(x, w)  y = Softmax(p) }"
CONV = "(float[1,32,14,14] x) => (float[] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
STREAM = """(float[3] x, float[3] sum, int64 rate) => (float[3] y, float[3] next) {
  fast = Constant<value = int64 {16000}>()
  isFast = Equal(rate, fast)
  step = If(isFast) <then_branch = t () => (float[3] a) { a = Add(x, x) },
                     else_branch = e () => (float[3] b) { b = Neg(x) }>
  next = Add(step, sum)
  y = Identity(next) }"""
SIGNED = """(float[n] x) => (float[] y) {
  total = ReduceSum<keepdims = 0>(x)  zero = Constant<value = float {0}>()
  isPositive = Greater(total, zero)
  y = If(isPositive) <then_branch = t () => (float[] a) { a = Concat<axis = 0>(x, x) },
                      else_branch = e () => (float[] b) { b = Unique(x) }> }"""
LOOP = """(float[3] x, int64 trips) => (float[3] y) {
  y = Loop(trips, "", x) <body = b (int64 i, bool c, float[3] v) => (bool d, float[3] w) {
    d = Identity(c)  w = Add(v, v) }> }"""


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def with_weights(text, *shape):
    made = onnx.parser.parse_model(HEADER + text)
    made.graph.initializer.append(onnx.numpy_helper.from_array(noise(*shape), "w"))
    onnx.save(made, "model.onnx")
    return Path("model.onnx")


def build(source, *flags):
    smalti("build", source, "-o", "e.smalti", *flags)
    return Path("e.smalti")


def start(library, engine, requests, device="cpu", given=None):
    folders = [Path(f"request{number}") for number in range(len(requests))]
    for folder, request in zip(folders, requests, strict=True):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, value in request.items():
            np.save(folder / f"{name}.npy", value)
    words = [BUILD / f"bin/smalti_shipped_{library}", engine, device, "2", *folders]
    done = subprocess.run(words, input=given, capture_output=True, check=False)
    answers = [np.load(it / "y.out.npy") for it in folders] if done.returncode == 0 else None
    return answers, done.stderr.decode()


def answers_of(engine, *requests, **more):
    """From each of the three libraries, which must agree and have nothing to say."""
    expected, said = start("smalti", engine, requests, **more)
    assert said == ""
    for library in ("runtime", "runtime_static"):
        answers, said = start(library, engine, requests, **more)
        assert said == ""
        assert [it.tobytes() for it in answers] == [it.tobytes() for it in expected]
    return expected


def refusal_of(engine, *requests, **more):
    answers, said = start("runtime", engine, requests, **more)
    assert answers is None
    return said


def follow(refusal, **values):
    """Runs the command that it names."""
    (command,) = re.findall(r"smalti build .*", refusal)
    for name, value in values.items():
        command = command.replace(name, value)
    call("sh", "-c", f"{Path(BINARY).parent}/{command}")


def softmax_of(x):
    weights = onnx.numpy_helper.to_array(onnx.load("model.onnx").graph.initializer[0])
    powers = np.exp(x.astype("f8") @ weights)
    return powers / powers.sum(-1, keepdims=True)


def test_it_is_small_and_stands_alone():
    call("strip", "-o", "stripped.so", LIBRARY)
    assert Path("stripped.so").stat().st_size < 3_000_000
    needed = set(re.findall(r"NEEDED.*\[(.*?)\.so", call("readelf", "-d", LIBRARY).stdout))
    assert needed <= {"libc", "libm", "libgcc_s", "libstdc++", "ld-linux-x86-64"}
    symbols = call("nm", "-C", LIBRARY).stdout
    assert "smalti::Session::run" in symbols
    assert not re.search(r"llvm::|LLVM|onnx::|protobuf|re2::|lowerGraph|Specialiser", symbols)


@pytest.mark.parametrize("flags", [[], ["--compact"], ["--target", "aarch64,x86-64"]])
def test_a_model_with_free_dimensions_runs_at_any_size(flags):
    engine = build(with_weights(LAYER, 96, 96), *flags)
    inputs = [noise(*sizes, 96) for sizes in [(1, 1), (1, 7), (3, 100), (40, 2), (1, 20000)]]
    for x, y in zip(inputs, answers_of(engine, *({"x": x} for x in inputs)), strict=True):
        np.testing.assert_allclose(y, softmax_of(x), atol=1e-4)


def test_an_engine_keeps_its_states_and_pinned_inputs():
    engine = build(model(STREAM), "--state", "sum=next", "--pin", "rate=16000")
    x = np.array([1, 2, 3], "f4")
    assert [y.tolist() for y in answers_of(engine, {"x": x}, {"x": x})] == [[2, 4, 6], [4, 8, 12]]


def test_control_flow():
    x = np.array([1, 2, 3], "f4")
    requests = [{"x": x, "trips": np.array(count)} for count in (0, 1, 5)]
    assert [y[0] for y in answers_of(build(model(LOOP)), *requests)] == [1, 2, 32]


def test_an_engine_loads_under_any_name_and_from_memory():
    engine = build(with_weights(LAYER, 96, 96)).rename("weights.onnx")
    request = {"x": noise(2, 5, 96)}
    (expected,) = answers_of(engine, request)
    np.testing.assert_allclose(expected, softmax_of(request["x"]), atol=1e-4)
    np.testing.assert_array_equal(answers_of("-", request, given=engine.read_bytes())[0], expected)
    assert "it is cut short" in refusal_of("-", request, given=engine.read_bytes()[:-1])


def test_further_cpu_targets_and_compact_engines_add_no_weights():
    source = with_weights(CONV, 512, 32, 3, 3)
    request, weights = {"x": noise(1, 32, 14, 14)}, source.stat().st_size
    one = build(source, "--target", "x86-64").stat().st_size
    (expected,) = answers_of("e.smalti", request)
    first = build(source, "--target", "aarch64").stat().st_size
    assert min(one, first) > 2 * weights
    for flags, most in [("--target=aarch64,x86-64", first), ("--target=x86-64 --compact", weights)]:
        assert build(source, *flags.split()).stat().st_size < most + weights / 8
        np.testing.assert_array_equal(answers_of("e.smalti", request)[0], expected)


@pytest.mark.parametrize("format", [1, 2])
def test_an_engine_of_another_build(format):
    engine = Path(shutil.copy(ROOT / f"tests/apps/format-{format}.smalti", "it's old.smalti"))
    refusal = refusal_of(engine, {})
    assert "saved by another build" in refusal
    follow(refusal)
    assert "another build" not in start("runtime", engine, [{}])[1]


def test_a_device_that_it_has_no_code_for():
    engine, request = (
        build(with_weights(LAYER, 96, 96), "--target", "aarch64"),
        {"x": noise(1, 2, 96)},
    )
    refusal = refusal_of(engine, request, device="auto")
    assert "was built for aarch64:4, and this is x86-64" in refusal
    follow(refusal)
    answers_of(engine, request)
    assert "aarch64" in smalti("inspect", engine).stdout


def test_sizes_that_it_has_no_code_for():
    engine, request = build(with_weights(LAYER, 96, 96)), {"x": noise(5000, 1, 96)}
    refusal = refusal_of(engine, request)
    assert "no code for sizes up to b = 16384, n = 1" in refusal
    Path("samples").mkdir()
    np.save("samples/long.npy", request["x"])
    follow(refusal, FOLDER="samples")
    answers_of(engine, request)

    refusal = refusal_of(build("model.onnx", "--shape", "x=1x1..8x96"), request)
    assert 'input "x"' in refusal
    follow(refusal, **{"NAME=SIZES": "x=5000x1x96"})
    answers_of(engine, request)


def test_a_branch_that_it_has_no_code_for():
    Path("samples").mkdir()
    np.save("samples/a.npy", np.array([1, -1, 2, 5], "f4"))
    warning = smalti("build", model(SIGNED), "--samples", "samples", "-o", "e.smalti").stderr
    assert 'the samples take only one branch of If "y"' in warning
    refusal = refusal_of("e.smalti", {"x": -np.ones(4, "f4")})
    assert "no code for the shapes or the branches of these inputs (x[4])" in refusal
    np.save("samples/b.npy", np.array([-3, -1, -1, 2], "f4"))
    follow(refusal, FOLDER="samples")
    assert answers_of("e.smalti", {"x": -np.ones(4, "f4")})[0].tolist() == [-1]

    build(model(SIGNED), "--samples", "samples", "--target", "aarch64")
    refusal = refusal_of("e.smalti", {})
    assert "with its samples: " in refusal
    follow(refusal, FOLDER="samples")
    answers_of("e.smalti", {"x": -np.ones(4, "f4")}, {"x": np.ones(4, "f4")})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (SIGNED.replace("float {0}", "float {100}"), 'take only one branch of If "y"'),
        (
            """(float[n] x) => (float[] y) { top = ReduceMax(x)  whole = Ceil(top)
            size = Cast<to = 7>(whole)  y = Tile(x, size) }""",
            'never give a size above 1 to Tile "y"',
        ),
    ],
)
def test_a_build_fails_where_made_up_inputs_miss_code(text, complaint):
    done = smalti("build", model(text), "--shape", "x=4", "-o", "e.smalti", status=2)
    assert f'give --samples, since made-up values for input "x" {complaint}' in done.stderr
    assert not Path("e.smalti").exists()


def test_sizes_of_one_that_are_squeezed_or_broadcast():
    engine = build(model("(float[n,1,4] x) => (float[] y) { y = Squeeze(x) }"))
    answers = answers_of(engine, {"x": noise(1, 1, 4)}, {"x": noise(3, 1, 4)})
    assert [y.shape for y in answers] == [(4,), (3, 4)]

    source = model("(float[n,4] a, float[m,4] b) => (float[] y) { y = Add(a, b) }")
    engine = build(source, "--shape", "a=1..8x4", "--shape", "b=1..8x4")
    requests = [{"a": noise(n, 4), "b": noise(m, 4)} for n, m in [(3, 1), (1, 8), (5, 5)]]
    for request, y in zip(requests, answers_of(engine, *requests), strict=True):
        np.testing.assert_array_equal(y, request["a"] + request["b"])
    assert 'dimension "m" of input "b" is 1' in smalti("build", source, "-o", "e.smalti").stderr
    wrong = {"a": noise(2, 4), "b": noise(3, 4)}
    assert refusal_of("e.smalti", wrong).startswith(start("smalti", "e.smalti", [wrong])[1].strip())


def test_damage_is_not_mistaken_for_missing_code():
    engine = build(with_weights(LAYER, 96, 96), "--shape", "x=1x8x96", "--compact")
    contents = engine.read_bytes()
    weights = onnx.load("model.onnx").graph.initializer[0].raw_data
    engine.write_bytes(contents.replace(weights, weights[::-1]))
    assert "the saved engine is damaged" in refusal_of(engine, {"x": noise(1, 8, 96)})


def test_what_it_leaves_out_is_refused_by_name():
    assert "not a saved engine" in refusal_of(DEMO / "shapes.onnx", {})
    assert "No such file" in refusal_of("absent.bin", {})
    engine = build(model('(string[1] x) => (bool[1] y) { y = RegexFullMatch<pattern = "a">(x) }'))
    assert re.search("RegexFullMatch.*no regular expressions", refusal_of(engine, {}))


def test_an_engine_holds_its_custom_operators():
    plugin = "--plugin", BUILD / "lib/libexample_plugin.so"
    source = ROOT / "apps/examples/plugin.onnxtxt"
    build(source, *plugin)
    request = {
        it.name: noise(*(d.dim_value or 3 for d in it.type.tensor_type.shape.dim))
        for it in onnx.parser.parse_model(source.read_text()).graph.input
    }
    (answer,), _ = start("runtime", "e.smalti", [request])
    inputs = [word for name in request for word in ("-i", f"{name}=request0/{name}.npy")]
    smalti("run", source, *plugin, *inputs, "-o", "out")
    np.testing.assert_allclose(answer, np.load("out/y.npy"), rtol=1e-5, atol=1e-6)


def test_the_example_is_one_static_program():
    smalti("build", DEMO / "shapes.onnx", "--labels", DEMO / "labels.txt", "-o", "shapes.smalti")
    call(
        "c++",
        "-std=c++20",
        "-static",
        f"-I{ROOT}/engine/include",
        ROOT / "apps/examples/embedded.cpp",
        BUILD / "lib/libsmalti-runtime.a",
        "-o",
        "embedded",
    )
    Path("shapes.smalti").unlink()
    assert "NEEDED" not in call("readelf", "-d", "embedded").stdout
    image = Image.open(DEMO / "sample.png").convert("RGB").resize((32, 32))
    np.save("pixels.npy", np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255)
    assert call("./embedded", "pixels.npy").stdout == "star\n"
