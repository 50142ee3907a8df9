"""`smalti quantize`, and the --samples and --wide flags."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper
from test_cli import DEMO, scratch, smalti  # noqa: F401

from models.reference import relative_l2

RANDOM = np.random.default_rng(0)
# Half a step of uniform noise, over a few layers.
ERRORS = {"int8": 0.03, "fp8": 0.1, "int4": 0.2}


def save(
    graph: str, opset: int = 11, dtype: str = "f4", spread: float = 0.2, **shapes: tuple[int, ...]
) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : {opset}]> m {graph}')
    for name, shape in shapes.items():
        weight = RANDOM.normal(0, spread, shape).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    onnx.save(model, "model.onnx")


def save_with_functions() -> None:
    """Two calls multiply by A and by B, the second through another function, and "y" by C."""
    graph = """(float[8,32] x) => (float[8,32] y) {
            [first] a = own.layer(x, A)  [second] b = own.block(a, B)  y = MatMul(b, C) }
        <domain: "own", opset_import: ["" : 17]>
        layer (p, w) => (q) { [inner] i = MatMul(p, w)  q = Relu(i) }
        <domain: "own", opset_import: ["" : 17, "own" : 1]>
        block (p, w) => (q) { i = own.layer(p, w)  q = Add(i, p) }"""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17, "own" : 1]> m {graph}'
    )
    weights = np.random.default_rng(0).normal(0, 0.2, (3, 32, 32)).astype("f4")
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, "ABC"))
    onnx.save(model, "model.onnx")


def write_samples(folder: str, arrays: np.ndarray) -> None:
    Path(folder).mkdir()
    for number, array in enumerate(arrays):
        np.save(f"{folder}/{number}.npy", array)


def in_onnx_runtime(path: str, x: np.ndarray) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    # Or its int8 products saturate, on a CPU without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def check(kind: str, samples: np.ndarray, *flags: str) -> str:
    """Quantizes on all samples but one, and expects the error on that one to be as reported."""
    write_samples("samples", samples[1:])
    write_samples("other", samples[:1])
    folders = ["--samples", "samples", "--check", "other"]
    report = smalti("quantize", "model.onnx", "--to", kind, "-o", "q.onnx", *folders, *flags).stdout
    onnx.checker.check_model("q.onnx", full_check=True)
    error = relative_l2(*(in_onnx_runtime(path, samples[0]) for path in ("q.onnx", "model.onnx")))
    assert 0 < error < ERRORS[kind]
    assert float(re.findall(r"L2 error (\S+),", report)[0]) == pytest.approx(error, rel=0.15)
    return report


@pytest.mark.parametrize("kind", ERRORS)
def test_every_kind_of_weight(kind: str) -> None:
    graph = """(float[n,8,6,6] x) => (float[n,9] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, C)  r = Add(c, x)  d = Conv<group = 8>(r, D)
        f = Flatten(d)  g = Gemm<transB = 1>(f, G)  p = Relu(g)  a = MatMul(p, A)
        t = Transpose(B)  y = MatMul(a, t) }"""
    save(graph, C=(8, 8, 3, 3), D=(8, 1, 3, 3), G=(45, 128), A=(45, 33), B=(9, 33))
    report = check(kind, RANDOM.normal(size=(17, 8, 8, 6, 6)).astype("f4"))
    assert f"with {3 if kind == 'int4' else 4} of 5 nodes" in report
    assert 'kept Conv "d"' in report
    assert not {"G", "A", "B"} & {tensor.name for tensor in onnx.load("q.onnx").graph.initializer}


def read_as_codes(kind: str) -> list[list[bool]]:
    """For each node of that kind in the quantised model, which inputs are dequantised."""
    nodes = onnx.load("q.onnx").graph.node
    codes = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    codes |= {node.output[0] for node in nodes if node.output[0].endswith("_rescaled")}
    return [[name in codes for name in node.input] for node in nodes if node.op_type == kind]


def kernels_on_hopper(shape: str) -> str:
    flags = ["--target", "sm_90a", "--precision", "fp16", "--shape", f"x={shape}"]
    return smalti("inspect", "q.onnx", *flags, "--emit", "kernels").stdout


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_images_stay_quantised_between_convolutions(kind: str) -> None:
    graph = """(float[n,16,8,8] x) => (float[n,16,16,16] y) <float[4] s = {1, 1, 2, 2}> {
        a = Conv(x, A)  skip = Relu(a)  p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(skip)
        b = Conv(p, B)  c = Conv(p, C)  d = Add(b, c)  u = ConvTranspose<strides = [2, 2]>(d, U)
        j = Concat<axis = 1>(skip, u)  e = Conv(j, E)  r = Resize(e, "", s)  y = Conv(r, F) }"""
    square = (16, 16, 1, 1)
    save(graph, 13, A=square, B=square, C=square, U=(16, 32, 2, 2), E=(16, 48, 1, 1), F=square)
    assert "with 6 of 6 nodes" in check(kind, RANDOM.normal(size=(9, 4, 16, 8, 8)).astype("f4"))
    assert read_as_codes("MaxPool") == [[True]]
    assert read_as_codes("Add") == [[True, False]]
    assert read_as_codes("Resize") == [[True, False, False]]
    assert "buffer float16" not in kernels_on_hopper("64x16x8x8")


@pytest.mark.parametrize(
    "attributes",
    ["pads = [1, 1, 1, 1]", "ceil_mode = 1, count_include_pad = 1", "dilations = [1, 1]"],
)
def test_onnx_runtime_pools_a_quantised_image_alike(attributes: str) -> None:
    graph = f"""(float[n,16,8,8] x) => (float[n,16,h,w] y) {{ a = Conv(x, A)  r = Relu(a)
        p = AveragePool<kernel_shape = [3, 3], strides = [2, 2], {attributes}>(r)
        y = Conv(p, B) }}"""
    save(graph, 19, A=(16, 16, 1, 1), B=(16, 16, 1, 1))
    check("int8", RANDOM.normal(size=(9, 4, 16, 8, 8)).astype("f4"))


def test_a_budget_leaves_queries_and_keys_unclipped() -> None:
    graph = """(float[n,40,32] x) => (float[n,40,32] y) { q = MatMul(x, A)  k = MatMul(x, B)
        t = Transpose<perm = [0, 2, 1]>(k)  p = MatMul(q, t)  s = Softmax(p)  y = MatMul(s, x) }"""
    save(graph, 13, spread=0.06, A=(32, 32), B=(32, 32))
    write_samples("samples", RANDOM.normal(size=(16, 4, 40, 32)).astype("f4"))
    flags = ["--to", "fp8", "--max-error", "0.2", "--samples", "samples", "-o", "q.onnx"]
    assert "2 nodes in fp8" in smalti("quantize", "model.onnx", *flags).stdout
    assert read_as_codes("MatMul")[2] == [False, False]


def test_groups_and_gates_are_quantised() -> None:
    graph = """(float[n,32,6,6] x) => (float[n,16,6,6] y) {
        g = Conv<group = 8, pads = [1, 1, 1, 1]>(x, G)  r = Relu(g)  m = GlobalAveragePool(r)
        a = Conv(m, A)  b = Conv(a, B)  s = Sigmoid(b)  t = Mul(s, r)  y = Conv(t, C) }"""
    save(graph, G=(32, 4, 3, 3), A=(4, 32, 1, 1), B=(32, 4, 1, 1), C=(16, 32, 1, 1))
    assert "with 4 of 4 nodes" in check("int8", RANDOM.normal(size=(9, 8, 32, 6, 6)).astype("f4"))
    assert read_as_codes("GlobalAveragePool") == [[True]]
    assert read_as_codes("Mul") == [[False, True]]
    kernels = kernels_on_hopper("64x32x6x6")
    assert "Conv uint8" in kernels
    assert kernels.count("Pointwise") == 1


@pytest.mark.parametrize(
    ("depth", "keys", "rounded"),
    [(32, "Identity(k)", True), (24, "Identity(k)", False), (32, "Concat<axis = 1>(x, k)", False)],
)
def test_fp8_rounds_queries_and_keys_where_that_is_faster(
    depth: int, keys: str, rounded: bool
) -> None:
    """Keys that are joined to an input stand for a KV cache."""
    graph = f"""(float[n,40,{depth}] x) => (float[n,40,{depth}] y) {{
        all = MatMul(x, A)  q, k, v = Split<axis = 2>(all)  j = {keys}  w = {keys.replace("k", "v")}
        t = Transpose<perm = [0, 2, 1]>(j)  p = MatMul(q, t)  s = Softmax(p)  y = MatMul(s, w) }}"""
    save(graph, 13, spread=0.06, A=(depth, 3 * depth))
    check("fp8", RANDOM.normal(size=(9, 4, 40, depth)).astype("f4"))
    assert read_as_codes("MatMul")[1] == [rounded, rounded]
    flags = ["--target", "sm_90a", "--precision", "fp16", "--shape", f"x=64x40x{depth}", "--plan"]
    plan = smalti("inspect", "q.onnx", *flags).stdout
    assert ("e4m3" in plan) == rounded
    assert not rounded or plan.count("pointwise_") == 1


def test_a_table_shrinks_and_a_named_node_is_spared() -> None:
    graph = """(int64[n] x) => (float[n,8] y) {
        e = Gather(E, x)  a = MatMul(e, A)  y = MatMul(a, B) }"""
    save(graph, 18, E=(4096, 64), A=(64, 8), B=(8, 8))
    assert 'kept MatMul "y"' in check("int8", RANDOM.integers(0, 4096, (5, 99)), "--wide", "y*")
    assert Path("q.onnx").stat().st_size < 0.3 * Path("model.onnx").stat().st_size


@pytest.mark.parametrize(("wide", "floats"), [("first", "A"), ("second", "B"), ("inn*", "AB")])
def test_a_wide_node_may_be_a_call_or_in_a_function(wide: str, floats: str) -> None:
    save_with_functions()
    check("int8", np.random.default_rng(0).normal(size=(9, 8, 32)).astype("f4"), "--wide", wide)
    assert {it.name for it in onnx.load("q.onnx").graph.initializer} & set("ABC") == set(floats)


def test_a_huge_channel_does_not_drown_the_others() -> None:
    graph = "(float[n,64] x) => (float[n,8] y) { y = MatMul(x, A) }"
    save(graph, A=(64, 8))
    model, samples = onnx.load("model.onnx"), RANDOM.normal(size=(9, 50, 64)).astype("f4")
    weight = numpy_helper.to_array(model.graph.initializer[0]).copy()
    weight[3] /= 30
    samples[..., 3] *= 30
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weight, "A"))
    onnx.save(model, "model.onnx")
    check("int8", samples)


def stored_sizes() -> list[int]:
    """The elements of the quantised model's large constants."""
    sizes = [int(np.prod(tensor.dims)) for tensor in onnx.load("q.onnx").graph.initializer]
    return [size for size in sizes if size >= 2048]


@pytest.mark.parametrize("kind", ERRORS)
def test_a_shared_weight_is_stored_once(kind: str) -> None:
    """Both weights meet two activations, one of them the same, in three spellings."""
    graph = """(float[n,64] x) => (float[n,64] y) {
        r = Relu(x)  s = Tanh(x)  same = Identity(A)  t = Transpose(A)
        a = MatMul(x, A)  b = MatMul(s, B)  c = MatMul(r, same)  d = MatMul(r, B)
        e = Gemm<transB = 1>(x, t)  y = Sum(a, b, c, d, e) }"""
    save(graph, A=(64, 64), B=(64, 64))
    samples = RANDOM.normal(size=(9, 50, 64)) * RANDOM.uniform(0.3, 3, 64)
    assert "with 5 of 5 nodes" in check(kind, samples.astype("f4"))
    assert stored_sizes() == [4096, 4096]
    if kind == "int8":
        kernels = smalti("inspect", "q.onnx", "--target", "x86-64-v3", "--plan").stdout
        assert "Contract int32" in kernels
        assert "Contract float32" not in kernels


@pytest.mark.parametrize(("flags", "copies"), [([], 2), (["--wide", "y"], 1)])
def test_a_shared_table_is_quantised_if_its_floats_then_go(flags: list[str], copies: int) -> None:
    graph = """(int64[n] x) => (float[n,4096] y) {
        e = Gather(E, x)  back = Neg(x)  f = Gather(E, back)  s = Add(e, f)
        a = MatMul(s, A)  y = Gemm<transB = 1>(a, E) }"""
    save(graph, 18, E=(4096, 64), A=(64, 64))
    report = check("int8", RANDOM.integers(0, 4096, (9, 99)), *flags)
    assert ('kept Gather "f"' in report) == bool(flags)
    assert stored_sizes().count(4096 * 64) == copies


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize(("inputs", "weights"), [(1, 1), (1e-4, 1e3), (1e3, 5e-4)])
def test_float16_of_any_magnitude(kind: str, inputs: float, weights: float) -> None:
    graph = "(float16[n,64] x) => (float16[n,8] y) { y = MatMul(x, A) }"
    save(graph, 17, "f2", 0.2 * weights, A=(64, 8))
    check(kind, RANDOM.normal(0, inputs, (9, 50, 64)).astype("f2"))


@pytest.mark.parametrize(
    ("opset", "node", "scale"),
    [(9, 'Upsample<mode = "linear">', 2), (9, "Upsample", 3), (10, "Resize", 0.75)],
)
def test_an_old_resize_keeps_its_meaning(opset: int, node: str, scale: float) -> None:
    graph = f"""(float[1,2,8,16] x) => (float[1,2,h,8] y) <float[4] s = {{1, 1, {scale}, 1}}> {{
        r = {node}(x, s)  y = MatMul(r, A) }}"""
    save(graph, opset, A=(16, 8))
    check("int8", RANDOM.normal(size=(9, 1, 2, 8, 16)).astype("f4"))


@pytest.mark.parametrize(
    ("opset", "node"), [(11, "Hardmax(x)"), (18, "GroupNormalization<num_groups = 2>(x, S, S)")]
)
def test_refuses_what_a_later_opset_would_change(opset: int, node: str) -> None:
    graph = f"(float[2,4,4] x) => (float[2,4,8] y) {{ h = {node}  y = MatMul(h, A) }}"
    save(graph, opset, A=(4, 8), S=(2,))
    assert '"h": ' in smalti("quantize", "model.onnx", "--to=int4", "-oq.onnx", status=3).stderr


def test_calibrates_on_images() -> None:
    for name in ["a.png", "stars/a.png", "stars/b.PNG", "__MACOSX/stars/._a.png"]:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).write_bytes((DEMO / "sample.png").read_bytes())
    Path("images/notes.txt").write_text("passed over")
    flags = ["--to", "int8", "--samples", "images", "-o", "q.onnx"]
    report = smalti("quantize", DEMO / "shapes.onnx", *flags).stdout
    assert float(re.findall(r"lowest cosine (\S+)", report)[0]) > 0.999
    assert "on 3 samples" in report


def test_refuses_what_it_cannot_do_and_loses_nothing() -> None:
    save("(float[n,4] x) => (float[n,8] y) { y = MatMul(x, A) }", A=(4, 8))
    before = Path("model.onnx").read_bytes()
    write_samples("empty", np.zeros(0))
    write_samples("wrong", np.zeros((2, 3, 5), "f4"))
    write_samples("nan", np.full((1, 3, 4), np.nan, "f4"))
    for flags, status, text in [
        ("--to int8 -o q.onnx", 2, "needs --samples"),
        ("--to int8 -o q.onnx --samples absent", 2, "absent"),
        ("--to int8 -o q.onnx --samples empty", 2, "empty has no"),
        ("--to int8 -o q.onnx --samples wrong", 2, "wrong/0.npy is float32[3,5]"),
        ("--to int4 -o q.onnx --check wrong", 2, "wrong/0.npy is float32[3,5]"),
        ("--to int4 -o q.onnxtxt", 2, "cannot end in .onnxtxt"),
        ("--to int8 -o q.onnx --samples nan", 2, "not finite"),
        ("--to int4 -o q.onnx --wide z", 2, 'no node named "z"'),
        ("--to int4 -o q.onnx --wide y", 3, "left to quantize"),
        ("--to int4 -o absent/q.onnx", 2, "cannot write"),
        ("--to int4 -o ./model.onnx", 2, "cannot replace the original"),
    ]:
        assert text in smalti("quantize", "model.onnx", *flags.split(), status=status).stderr
    assert not list(Path().glob("q.onnx*"))
    assert Path("model.onnx").read_bytes() == before


@pytest.mark.parametrize("tail", ["y = MatMul(r, B)", "p = MatMul(r, B)  y = Unique(p)"])
def test_samples_find_what_overflows_fp16(tail: str) -> None:
    save(
        f"(float[n,32] x) => (float[] y) {{ a = MatMul(x, A)  r = Relu(a)  {tail} }}",
        A=(32, 32),
        B=(32, 32),
    )
    write_samples("quiet", np.ones((1, 2, 32), "f4"))
    write_samples("loud", np.full((1, 2, 32), 1e5, "f4"))
    flags = ["--target", "sm_90a", "--precision", "fp16", "-o", "e.smalti", "--samples"]
    assert "stay float32" not in smalti("build", "model.onnx", *flags, "quiet").stderr
    assert 'Relu "r": reaches' in smalti("build", "model.onnx", *flags, "loud").stderr


def test_a_saved_engine_remembers_its_wide_nodes() -> None:
    save("(float[64,32] x) => (float[] y) { y = MatMul(x, A) }", A=(32, 32))
    target = ["--target", "sm_90a", "--precision", "fp16"]
    smalti("build", "model.onnx", *target, "--wide", "y", "-o", "e.smalti")
    assert "float16" in smalti("inspect", "model.onnx", *target, "--emit", "kernels").stdout
    assert "float16" not in smalti("inspect", "e.smalti", *target, "--emit", "kernels").stdout
