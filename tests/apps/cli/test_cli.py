"""The command line, the example and the installed files, as a user meets them."""

import json
import os
import re
import resource
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

ROOT = Path(__file__).parents[3]
BUILD = ROOT / "build"
BINARY = os.environ.get("SMALTI_BINARY", BUILD / "bin/smalti")
DEMO = ROOT / "models/demo"
HEADER = '<ir_version: 9, opset_import: ["" : 20]> model '
NEGATE = "(float[n,3,k] x) => (float[n,3,k] y) { y = Neg(x) }"

Done = subprocess.CompletedProcess[str]


@pytest.fixture(autouse=True)
def scratch(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(BUILD / "test-cache"))


def call(*words: object, status: int = 0) -> Done:
    done = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def smalti(command: str, *words: object, status: int = 0) -> Done:
    device = [] if "--device" in words else ["--device", "cpu"]
    return call(BINARY, command, *device, *words, status=status)


def model(text: str) -> Path:
    Path("model.onnxtxt").write_text(HEADER + text)
    return Path("model.onnxtxt")


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "<u2", ">i4", "<u8", ">f2", "<f4", ">f8", "g", "<c8", ">c16", "G"]
)
@pytest.mark.parametrize(("order", "version"), [("C", (1, 0)), ("F", (2, 0)), ("F", (3, 0))])
def test_reads_every_kind_of_npy(dtype: str, order: str, version: tuple[int, int]) -> None:
    values = (np.arange(24).reshape(2, 3, 4) % 5).astype(dtype, order=order)
    with Path("x.npy").open("wb") as file:
        np.lib.format.write_array(file, values, version)
    smalti("run", model(NEGATE), "-i", "x.npy", "-o", "out")
    np.testing.assert_array_equal(np.load("out/y.npy"), -values.real.astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (np.full((1, 3, 1), 1e39), "float32 cannot hold element 0, 1e+39"),
        (np.full((1, 3, 1), 2**63 - 1), "would change element 0, 9223372036854775807"),
        (np.full((1, 3, 1), 1j), "imaginary part"),
        (np.array(["a"]), "not numbers"),
        (np.array([None]), "not numbers"),
        (np.zeros(1, "f4,f4"), "records"),
        (np.zeros((1, 4, 1), "f4"), 'input "x" has shape [1,4,1], but the model takes [n,3,k]'),
        (np.zeros(3, "f4"), 'input "x" has shape [3]'),
    ],
)
def test_refuses_arrays_that_do_not_fit(values: np.ndarray, complaint: str) -> None:
    np.save("x.npy", values)
    assert complaint in smalti("run", model(NEGATE), "-i", "x.npy", status=2).stderr


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ("{'descr': '<f4', 'fortran_order': False, 'shape': (1L, 3L, 1L), }", ""),
        ('{"shape":(1,3,1,),"descr":"<f4"}', ""),
        ("{'descr': [('a', '<f4')], 'shape': (1, 3, 1)}", "named fields"),
        ("{'descr': '<f4'}", "damaged"),
        ("{'descr': '<f4', 'shape': (1, 3, 1), 'other': 1}", "damaged"),
        ("{'descr': '<f4', 'shape': (1, -3, 1)}", "damaged"),
        ("{'descr': '<f4', 'shape': (99999999999999999999,)}", "damaged"),
        ("{'descr': '<f4', 'shape': (" + "1," * 65 + ")}", "damaged"),
        ("{'descr': '<f4', 'shape': (1, 3, 1)", "damaged"),
    ],
)
def test_reads_npy_headers_that_numpy_would_not_write(header: str, complaint: str) -> None:
    start = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little")
    Path("x.npy").write_bytes(start + header.encode() + bytes(12))
    result = smalti("run", model(NEGATE), "-i", "x.npy", status=2 if complaint else 0)
    assert complaint in result.stderr


def test_refuses_damaged_npy_files() -> None:
    np.save("x.npy", np.zeros((1, 3, 1), "f4"))
    whole = Path("x.npy").read_bytes()
    huge = whole.replace(b"(1, 3, 1), }" + b" " * 12, b"(1, 3, 1000000000000), }")
    for damaged in [whole[:size] for size in (0, 5, 9, 40, len(whole) - 1)] + [huge]:
        Path("x.npy").write_bytes(damaged)
        assert "x.npy: " in smalti("run", model(NEGATE), "-i", "x.npy", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        ("", 2, 'input "x" float32[n,3,k] is missing'),
        ("-i z=x.npy", 2, 'there is no input "z"'),
        ("-i x=x.npy -i x=x.npy", 2, "given twice"),
        ("-i x.npy -i x.npy", 2, "one input too many"),
        ("-i absent.npy", 2, "absent.npy: No such file"),
        ("-i x.npy -o x.npy", 2, "x.npy: "),
        ("-i x.npy --mean 1", 2, "apply to images"),
        ("-i x.npy --resize crop", 2, "--resize: "),
        ("-i x.npy --labels ''", 2, "--labels: its value is empty"),
        ("-i x.npy --shape x=1x3x", 2, "write NAME=1x3x224x224"),
        ("-i x.npy --shape x=8..1x3x1", 2, "a range goes up"),
        ("-i x.npy --shape z=1", 2, 'a shape is given for "z"'),
        ("-i x.npy --shape x=1x3", 2, "rank 2"),
        ("-i x.npy --shape x=1x4x1", 2, "but the model takes"),
        ("-i x.npy --shape x=2x3x1", 2, "but the model takes [2,3,1]"),
        ("-i x.npy --device tpu", 2, 'unknown device "tpu"'),
        ("-i x.npy --device hip:x", 2, "cuda[:N], hip[:N] or opencl[:N]"),
        ("-i x.npy --precision fp16", 3, "needs a GPU"),
        ("-i x.npy --precision tf32", 3, "needs a GPU"),
        ("-i x.npy --device cpu --target sm_80", 2, "only a cuda device"),
        ("-i x.npy --threads 0", 2, "--threads"),
        ("--wrong", 2, "--wrong"),
    ],
)
def test_refuses_wrong_flags(flags: str, status: int, complaint: str) -> None:
    np.save("x.npy", np.zeros((1, 3, 1), "f4"))
    done = smalti("run", model(NEGATE), *shlex.split(flags), status=status)
    assert complaint in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ("build -o e.smalti -i x.npy", 2, "--input: build runs the model only with --tune"),
        ("build -o e.smalti --step-by-step", 2, "--step-by-step: "),
        ("build -o e.smalti --streams 2", 2, "--streams: "),
        ("inspect -i x.npy", 2, "--input: it needs --plan"),
        ("inspect --target sm_80", 2, "--target: it needs --plan or --emit"),
        ("inspect --plan --mean 1", 2, "apply to images"),
        ("inspect --plan --target x86-64 --precision tf32", 3, "tf32 needs a GPU"),
        ("bench --samples . --std 2", 2, "apply to images"),
        ("compare --resize crop", 2, "apply to images"),
        ("quantize --to int4 -o q.onnx --mean 1", 2, "apply to images"),
    ],
)
def test_refuses_flags_that_would_do_nothing(words: str, status: int, complaint: str) -> None:
    np.save("x.npy", np.zeros((1, 3, 1), "f4"))
    command, *flags = words.split()
    assert complaint in smalti(command, model(NEGATE), *flags, status=status).stderr


@pytest.mark.parametrize("command", ["run", "bench", "inspect", "compare"])
def test_refuses_bad_models(command: str) -> None:
    Path("cut.onnx").write_bytes((DEMO / "shapes.onnx").read_bytes()[:5000])
    Path("text.onnx").write_text("not a model")
    for name in ["absent.onnx", "cut.onnx", "text.onnx"]:
        assert smalti(command, name, status=2).stderr.count(name) == 1
    done = smalti(command, model("(uint8[n] x) => (uint8[h,w,3] y) { y = Unheard(x) }"), status=3)
    assert "Unheard" in done.stdout + done.stderr


def test_inspect_lists_nodes_beside_a_port_that_is_unsupported() -> None:
    classifier = model("(float[2] x) => (seq(map(int64, float)) y) { s = Odd(x)  y = Odder(s) }")
    lines = smalti("inspect", classifier, status=3).stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["output", "Odd", "Odder"]


def test_names_are_only_text() -> None:
    graph = onnx.parser.parse_model(HEADER + "(float[2] x) => (float[2] y) { y = Neg(x) }")
    graph.graph.output[0].name = graph.graph.node[0].output[0] = "../y\x1b"
    graph.graph.input[0].name = graph.graph.node[0].input[0] = "a=b"
    graph.graph.node[0].name = "<script>{}"
    onnx.save(graph, "model.onnx")
    np.save("c=d.npy", np.ones(2, "f4"))
    assert smalti("run", "model.onnx", "-i", "a=b=c=d.npy", "-o", "out").stdout.startswith("../y? ")
    assert np.load("out/.._y\x1b.npy").tolist() == [-1, -1]
    smalti("inspect", "model.onnx", "--plan", "-o", "plan.html")
    assert "&#60;script&#62;{}" in Path("plan.html").read_text()
    assert "<script" not in Path("plan.html").read_text()


@pytest.mark.parametrize(("shape", "channel"), [("1,3,2,5", 1), ("n,2,5,3", 3), ("3,2,5", 0)])
def test_resizes_and_normalises_images(shape: str, channel: int) -> None:
    image = Image.new("RGB", (50, 60), (0, 255, 0))
    image.paste((255, 0, 51), (0, 20, 50, 40))
    image.save("band.PNG")
    identity = model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}")
    flags = ["--resize", "crop", "--mean", "0.5,0,0.1", "--std", "0.25,1,2"]
    smalti("run", identity, "-i", "band.PNG", *flags, "-o", ".")
    pixels = np.moveaxis(np.load("y.npy"), channel, -1).reshape(10, 3)
    np.testing.assert_allclose(pixels, [[2, 0, 0.05]] * 10, atol=1e-6)


def test_keeps_an_images_own_size_where_it_may() -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(pixels).save("x.png")
    identity = model("(uint8[1,3,h,w] x) => (uint8[1,3,h,w] y) { y = Identity(x) }")
    smalti("run", identity, "-i", "x.png", "-o", ".")
    np.testing.assert_array_equal(np.load("y.npy")[0], pixels.transpose(2, 0, 1))


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "progressive.jpg"])
def test_refuses_an_image_that_is_cut_short(name: str) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    Image.fromarray(pixels).save(name, progressive="progressive" in name)
    whole = Path(name).read_bytes()
    identity = model("(uint8[1,3,h,w] x) => (uint8[1,3,h,w] y) { y = Identity(x) }")
    for length in (20, 60, len(whole) * 3 // 4, len(whole) - 20):
        Path(name).write_bytes(whole[:length])
        assert "cannot decode" in smalti("run", identity, "-i", name, status=2).stderr


def test_classifies_the_sample_however_its_files_were_saved() -> None:
    names = (DEMO / "labels.txt").read_text().splitlines()
    Path("labels.txt").write_bytes(("\ufeff" + "\r\n".join(names) + "\r\n\r\n").encode())
    Image.open(DEMO / "sample.png").convert("RGB").save("sample.jpg", quality=95)
    run = ("run", DEMO / "shapes.onnx", "-i", "sample.jpg", "--labels", "labels.txt")
    assert smalti(*run).stdout.splitlines()[1].split()[1] == "star"
    Path("labels.txt").write_text("\n".join(["background", *names]))
    assert "has 9 lines" in smalti(*run, status=2).stderr


def test_verify_counts_folders() -> None:
    x = np.arange(6, dtype="f4").reshape(1, 3, 2)
    for name, y in {"good": -x, "deep/off": -x * 1.01, "nan": x * np.nan}.items():
        data = Path("suite", name, "test_data_set_0")
        data.mkdir(parents=True)
        onnx.save(onnx.parser.parse_model(HEADER + NEGATE), data.parent / "model.onnx")
        onnx.save_tensor(onnx.numpy_helper.from_array(x), data / "input_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(y), data / "output_0.pb")
    printed = smalti("verify", "suite", status=1).stdout
    assert "differs in 5 of 6 elements, first at 1" in printed
    assert printed.endswith("1 passed, 2 failed\n")
    loose = smalti("verify", "suite/deep", "suite/good", "--rtol", "0.02")
    assert loose.stdout.endswith("2 passed, 0 failed\n")
    smalti("verify", "suite/good/test_data_set_0", status=2)


def test_bench_reports_profiles_tunes_and_writes_outputs() -> None:
    given = (DEMO / "shapes.onnx", "-i", DEMO / "sample.png")
    flags = ["--json", "--profile", "--trace", "trace.json", "--tune-log", "tune.txt"]
    figures = json.loads(smalti("bench", *given, *flags, "--seconds", 0, "-o", "bench").stdout)
    assert min(figures[key] for key in ("median_ms", "p99_ms", "host_ms", "compile_s")) > 0
    assert figures["peak_live_bytes"] <= figures["arena_bytes"] <= 1.2 * figures["peak_live_bytes"]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == len(figures["profile"])
    assert len(figures["profile"]) == figures["kernels"]
    log = Path("tune.txt").read_text()
    assert "chose" in log
    assert "MISMATCH" not in log
    smalti("run", *given, "-o", "run")
    outputs = [np.load(f"{folder}/probabilities.npy") for folder in ("bench", "run")]
    np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.parametrize(
    ("stage", "sign"),
    [("graph", "Conv"), ("kernels", "Conv"), ("llvm", "ptx_kernel"), ("asm", "wgmma.mma_async")],
)
def test_inspects_gpu_code_without_a_gpu(stage: str, sign: str) -> None:
    flags = ["--target", "sm_90a", "--precision", "fp16", "--emit", stage]
    assert sign in smalti("inspect", DEMO / "shapes.onnx", *flags).stdout


def test_plans_a_model_whose_shapes_depend_on_data() -> None:
    np.save("x.npy", np.array([0, 3, 0, 5], "f4"))
    path = model("(float[n] x) => (int64[1,k] y) { y = NonZero(x) }")
    assert "NonZero" in smalti("inspect", path, "--plan", "-i", "x.npy").stdout


def test_compare_agrees_on_the_demo() -> None:
    assert "agrees with the reference" in smalti("compare", DEMO / "shapes.onnx").stdout


def test_runs_without_a_usable_cache(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SMALTI_CACHE_DIR", os.devnull)
    np.save("x.npy", np.ones((1, 3, 1), "f4"))
    assert smalti("run", model(NEGATE), "-i", "x.npy").stdout == "y float32[1,3,1]: -1 -1 -1\n"


def test_the_example_builds_against_the_installed_library() -> None:
    call("cmake", "--install", BUILD, "--prefix", "first")
    prefix = Path("first").rename("moved").resolve()
    assert call(prefix / "bin/smalti", "devices").stdout.startswith("cpu ")
    exported = call("nm", "-DCj", "--defined-only", next(prefix.rglob("libsmalti.so"))).stdout
    strays = [name for name in exported.splitlines() if not re.match(r"([a-z ]+ )?smalti::", name)]
    assert strays == []
    assert not re.search(r"llvm|onnx|smalti::(ops|engine|codegen|importers)", exported)

    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(user CXX)
        find_package(smalti REQUIRED)
        add_executable(classify "{ROOT}/apps/examples/classify.cpp")
        target_link_libraries(classify smalti::smalti)""")
    call("cmake", "-S", ".", "-B", "user", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", "user")
    np.save("x.npy", np.array([[[3], [1], [2]]], "f4"))
    assert call("user/classify", model(NEGATE), "x.npy").stdout == "class 1\n"


def test_a_saved_engine_compiles_nothing(monkeypatch: pytest.MonkeyPatch) -> None:
    onnx.save(
        onnx.load(DEMO / "shapes.onnx"), "split.onnx", save_as_external_data=True, location="data"
    )
    flags = ["--target", "sm_70,sm_90a,x86-64", "--precision", "fp16"]
    assert smalti("build", "split.onnx", *flags, "-o", "all.smalti").stderr == ""
    smalti("build", "split.onnx", "--target", "sm_80", "--compact", "-o", "gpu.smalti")
    smalti("build", "split.onnx", "--tune", "-o", "tuned.smalti")
    Path("data").unlink()
    assert Path("gpu.smalti").stat().st_size < Path("all.smalti").stat().st_size
    assert b".target sm_70" in Path("all.smalti").read_bytes()
    assert "float16" in smalti("inspect", "all.smalti", "--plan", "--target", "sm_90a").stdout

    monkeypatch.setenv("SMALTI_CACHE_DIR", "cache")
    given = ("-i", DEMO / "sample.png", "--labels", DEMO / "labels.txt")
    for engine in ["all.smalti", "tuned.smalti"]:
        done = smalti("run", engine, *given)
        assert (done.stdout.splitlines()[1].split()[1], done.stderr) == ("star", "")
    assert not Path("cache").exists()
    done = smalti("run", "gpu.smalti", *given)
    assert done.stdout.splitlines()[1].split()[1] == "star"
    assert "compiling afresh: the engine was built for sm_80" in done.stderr


def test_a_saved_engine_keeps_tf32_unless_told_otherwise() -> None:
    for name in ["tf32", "fp16"]:
        flags = ["--target", "sm_80", "--precision", name]
        smalti("build", DEMO / "shapes.onnx", *flags, "-o", f"{name}.smalti")
    emit = ("--target", "sm_80", "--emit", "asm")
    assert ".tf32.tf32" in smalti("inspect", "tf32.smalti", *emit).stdout
    assert ".tf32.tf32" in smalti("inspect", "fp16.smalti", *emit, "--precision", "tf32").stdout
    assert ".tf32" not in smalti("inspect", "tf32.smalti", *emit, "--precision", "fp16").stdout
    for engine in ["tf32.smalti", "fp16.smalti"]:
        assert "mma.sync" not in smalti("inspect", engine, *emit, "--precision", "fp32").stdout
    smalti("run", "tf32.smalti", "-i", DEMO / "sample.png", "--device", "cpu")


def test_an_fp16_engine_runs_in_fp32_on_a_gpu_when_asked() -> None:
    if not re.search(r"^cuda:0(?!.*unusable)", call(BINARY, "devices").stdout, re.MULTILINE):
        pytest.skip("needs an NVIDIA GPU")
    square = model("(float[64,64] x) => (float[64,64] y) { y = MatMul(x, x) }")
    smalti("build", square, "--device", "cuda", "--precision", "fp16", "-o", "half.smalti")
    np.save("x.npy", np.eye(64, dtype="f4") * 2049 / 2048)  # float16 rounds it to 1
    run = ("run", "half.smalti", "--device", "cuda", "-i", "x.npy", "-o", ".")
    assert "afresh" not in smalti(*run).stderr
    assert np.load("y.npy")[0, 0] == 1
    assert "is in float16, and float32 is asked for" in smalti(*run, "--precision", "fp32").stderr
    assert np.load("y.npy")[0, 0] == (2049 / 2048) ** 2


def test_a_saved_engine_keeps_its_image_flags() -> None:
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 30, 3), np.uint8)).save("x.png")
    identity = model("(float[1,3,4,4] x) => (float[1,3,4,4] y) { y = Identity(x) }")
    flags = ["--resize", "crop", "--mean", "0.5,-1,0.1"]
    smalti("build", identity, *flags, "--std", "0.25", "-o", "first.smalti")
    smalti("build", "first.smalti", "-o", "second.smalti")

    def result(*words: object) -> list[float]:
        smalti("run", *words, "-o", ".")
        return np.load("y.npy").ravel().tolist()

    image = ("-i", "x=x.png")
    assert result("second.smalti", *image) == result(identity, *image, *flags, "--std", "0.25")
    assert result("second.smalti", *image) != result(identity, *image)
    overridden = result("first.smalti", *image, "--std", "2")
    assert overridden == result(identity, *image, *flags, "--std", "2")
    np.save("x.npy", np.ones((1, 3, 4, 4), "f4"))
    assert result("first.smalti", "-i", "x.npy") == [1] * 48


@pytest.mark.skipif("SMALTI_BINARY" in os.environ, reason="QEMU cannot run a sanitized program")
@pytest.mark.parametrize("lacking", ["-bmi1,-bmi2", "-abm", "-movbe"])
def test_a_saved_engine_takes_code_that_the_cpu_has_every_feature_for(lacking: str) -> None:
    conv = model("""(float[8,17,9,11] x) => (float[8,33,9,11] y) <int64[4] s = {33, 17, 3, 3}> {
        w = ConstantOfShape<value = float[1] {1}>(s)  y = Conv<pads = [1, 1, 1, 1]>(x, w) }""")
    smalti("build", conv, "--target", "x86-64,x86-64-v3", "-o", "both.smalti")
    smalti("build", conv, "--target", "x86-64-v3", "-o", "v3.smalti")
    np.save("x.npy", np.ones((8, 17, 9, 11), "f4"))
    run = ("qemu-x86_64", "-cpu", f"Haswell,{lacking}", BINARY, "run", "--device", "cpu")
    for engine, compiles in [("both.smalti", False), ("v3.smalti", True)]:
        done = call(*run, engine, "-i", "x.npy", "-o", ".")
        assert ("compiling afresh" in done.stderr) == compiles
        assert np.unique(np.load("y.npy").round(2)).tolist() == [68, 102, 153]


@pytest.mark.parametrize("words", ["build -o out/m.smalti", "quantize --to int4 -o out/m.onnx"])
@pytest.mark.parametrize("killed", [True, False])
def test_a_write_that_is_cut_short_leaves_only_the_previous_file(words: str, killed: bool) -> None:
    def limit_files() -> None:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 14, 1 << 14))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    command, *flags = words.split()
    Path("out").mkdir()
    Path(flags[-1]).write_text("previous")
    arguments = [BINARY, command, DEMO / "shapes.onnx", "--device", "cpu", *flags]
    done = subprocess.run(arguments, preexec_fn=limit_files, capture_output=True, check=False)
    assert done.returncode == (-signal.SIGXFSZ if killed else 1), done.stderr
    assert [path.read_text() for path in Path("out").iterdir()] == ["previous"]


@pytest.mark.parametrize("kind", ["int64", "double", "int8", "float"])
def test_pads_with_nothing_from_outside_the_input(kind: str) -> None:
    x = np.arange(1, 9).reshape(2, 4)
    np.save("x.npy", x.astype("f4" if kind == "float" else kind))
    ports = f"({kind}[2,4] x) => ({kind}[3,8] y)"
    padding = model(ports + " <int64[4] p = {1, 4, 0, 0}> { y = Pad(x, p) }")
    smalti("run", padding, "-i", "x.npy", "-o", ".")
    np.testing.assert_array_equal(np.load("y.npy"), np.pad(x, [(1, 0), (4, 0)]))


def test_endings_may_be_in_capitals() -> None:
    smalti("build", model(NEGATE), "--shape", "x=1x3x2", "-o", "NEGATE.SMALTI")
    x = np.arange(6, dtype="f4").reshape(1, 3, 2)
    Path("X.PB").write_bytes(onnx.numpy_helper.from_array(x).SerializeToString())
    smalti("run", "NEGATE.SMALTI", "-i", "X.PB", "-o", "out")
    assert np.array_equal(np.load("out/y.npy"), -x)


def test_a_saved_engine_keeps_its_ranges(monkeypatch: pytest.MonkeyPatch) -> None:
    assert smalti("build", model(NEGATE), "-o", "free.smalti").stderr == ""
    smalti("build", "free.smalti", "--shape", "x=1..5x3x1..20", "-o", "ranged.smalti")
    monkeypatch.setenv("SMALTI_CACHE_DIR", "cache")
    for rows, status in [(1, 0), (5, 0), (6, 2)]:
        np.save("x.npy", np.ones((rows, 3, 17), "f4"))
        smalti("run", "ranged.smalti", "-i", "x.npy", status=status)
    assert not Path("cache").exists()


def test_ranges_may_multiply_to_more_than_any_memory_holds() -> None:
    weights = ", ".join(["1"] * 64 * 2)
    gemm = f"""(float[n,n,64] x) => (float[n,n,2] y) <float[64,2] w = {{{weights}}}>
        {{ y = MatMul(x, w) }}"""
    np.save("x.npy", np.ones((3, 3, 64), "f4"))
    wide = f"1..{2**31}"
    flags = ["--threads=1", f"--shape=x={wide}x{wide}x64"]
    smalti("run", model(gemm), "-i", "x.npy", "-o", "out", *flags)
    np.testing.assert_array_equal(np.load("out/y.npy"), np.full((3, 3, 2), 64))


def test_refuses_damaged_engines_and_leaves_no_half_written_one() -> None:
    smalti("build", DEMO / "shapes.onnx", "-o", "good.smalti")
    whole = Path("good.smalti").read_bytes()
    flipped = [
        whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]
        for i in (0, 23, 40, 4100, len(whole) - 1)
    ]
    for damaged in [b"", whole[:20], whole[:5000], whole[:-1], *flipped]:
        Path("bad.smalti").write_bytes(damaged)
        assert "bad.smalti: " in smalti("inspect", "bad.smalti", status=2).stderr
    Path("bad.smalti").write_bytes(whole[:8] + b"\3" + whole[9:])
    assert "format 3" in smalti("inspect", "bad.smalti", status=3).stderr

    smalti(
        "build",
        model("(float[2,2] x) => (float[] y) { y = Unknown(x) }"),
        "-o",
        "good.smalti",
        status=3,
    )
    smalti("build", DEMO / "shapes.onnx", "--target", "sm_90a:0", "-o", "good.smalti", status=2)
    assert [path.read_bytes() for path in Path().glob("good*")] == [whole]
    assert not list(Path().glob(".*"))


def test_opens_the_first_releases_engine() -> None:
    """The file holds y = x @ arange(1024).reshape(32, 32), for 1 to 4 rows. Never remake it."""
    np.save("x.npy", np.eye(3, 32, dtype="f4"))
    done = smalti("run", ROOT / "tests/apps/format-1.smalti", "-i", "x.npy", "-o", ".")
    assert "saved by another build" in done.stderr
    np.testing.assert_array_equal(np.load("y.npy"), np.arange(96).reshape(3, 32))


def test_opens_an_engine_of_the_second_format() -> None:
    """Its weights are just over one piece of a checksum. Never remake it."""
    np.save("x.npy", np.eye(3, 513, 510, dtype="f4"))
    smalti("run", ROOT / "tests/apps/format-2.smalti", "-i", "x.npy", "-o", ".")
    weights = np.arange(513 * 512).reshape(513, 512) % 7
    np.testing.assert_array_equal(np.load("y.npy"), weights[510:])


def test_the_readme_shows_the_example_that_is_compiled() -> None:
    assert (ROOT / "apps/examples/classify.cpp").read_text() in (ROOT / "README.md").read_text()
