"""`smalti compare A B`, and the same report from `quantize --check`."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from test_cli import DEMO, HEADER, scratch, smalti  # noqa: F401
from test_quantize import in_onnx_runtime, write_samples

from models.reference import relative_l2

RANDOM = np.random.default_rng(0)
WEIGHTS = dict(zip("ABC", RANDOM.normal(0, 0.2, (3, 32, 32)).astype("f4"), strict=True))
NOISE = RANDOM.normal(0, 0.05, (32, 32)).astype("f4")
X = RANDOM.normal(size=(40, 1, 32)).astype("f4")
LAYERS = """(float[n,32] x) => (float[n,32] y) {
    a = MatMul(x, A)  r = Relu(a)  b = MatMul(r, B)  s = Add(b, a)  y = MatMul(s, C) }"""


def save(name: str, graph: str, **weights: np.ndarray) -> str:
    model = onnx.parser.parse_model(HEADER + graph)
    model.graph.initializer.extend(numpy_helper.from_array(it, k) for k, it in weights.items())
    onnx.save(model, name)
    return name


def spoiled() -> tuple[str, str]:
    """The second differs in the weights of node "b" alone."""
    noisy = WEIGHTS | {"B": WEIGHTS["B"] + NOISE}
    return save("a.onnx", LAYERS, **WEIGHTS), save("b.onnx", LAYERS, **noisy)


def section(report: str, start: str) -> list[str]:
    return re.search(rf"^{start}.*:\n((?:  .*\n)+)", report, re.MULTILINE)[1].splitlines()


def culprits(report: str) -> dict[str, list[float]]:
    """The errors round each node that adds more than float32's rounding."""
    rows = [line.split(maxsplit=3) for line in section(report, "where the error grows")[1:]]
    return {node: list(map(float, errors)) for *errors, node in rows if float(errors[0]) > 1e-6}


def test_reports_what_onnx_runtime_and_numpy_find() -> None:
    write_samples("in", X)
    report = smalti("compare", *spoiled(), "in").stdout
    expected, actual = (in_onnx_runtime(it, X[:, 0]) for it in ("a.onnx", "b.onnx"))
    assert f"y: relative L2 error {relative_l2(actual, expected):.1e}," in report
    before, after = expected.argmax(1), actual.argmax(1)
    assert 20 < sum(before == after) < 40
    assert f"y: top-1 agrees in {sum(before == after)} of 40 rows" in report

    errors = np.array(list(map(relative_l2, actual, expected)))
    order = np.argsort(-errors)
    worst = [line.split()[:2] for line in section(report, "the worst samples")]
    assert [name.rstrip(":") for _, name in worst] == [f"in/{k}.npy" for k in order[:5]]
    np.testing.assert_allclose([float(it) for it, _ in worst], errors[order[:5]], rtol=5e-3)
    changed = [k for k in order if before[k] != after[k]]
    listed = section(report, f"the answer changed in {len(changed)} of 40 samples")
    assert [line.split(maxsplit=1)[1] for line in listed] == [
        f"in/{k}.npy: class {before[k]} became class {after[k]}" for k in changed[:5]
    ]

    hidden = np.maximum(X[order[0]] @ WEIGHTS["A"], 0)
    error = relative_l2(hidden @ (WEIGHTS["B"] + NOISE), hidden @ WEIGHTS["B"])
    assert culprits(report)['MatMul "b"'] == pytest.approx([error, 0, error], rel=5e-3, abs=1e-6)
    assert len(culprits(report)) == 1


def test_tells_the_error_that_a_node_adds_from_that_which_it_inherits() -> None:
    noisy = WEIGHTS | {"A": WEIGHTS["A"] + NOISE, "C": WEIGHTS["C"] + NOISE / 10}
    np.save("x.npy", X[0])
    models = save("a.onnx", LAYERS, **WEIGHTS), save("b.onnx", LAYERS, **noisy)
    nodes = culprits(smalti("compare", *models, "x.npy").stdout)
    assert list(nodes) == ['MatMul "a"', 'MatMul "y"']

    def sums(weights: dict[str, np.ndarray]) -> np.ndarray:
        return np.maximum(X[0] @ weights["A"], 0) @ weights["B"] + X[0] @ weights["A"]

    y = sums(WEIGHTS) @ WEIGHTS["C"]
    added, after = (relative_l2(sums(it) @ noisy["C"], y) for it in (WEIGHTS, noisy))
    before = relative_l2(sums(noisy), sums(WEIGHTS))
    assert nodes['MatMul "y"'] == pytest.approx([added, before, after], rel=5e-3)


@pytest.mark.parametrize("budget", [[], ["--max-error", 0.1]])
def test_quantize_gives_the_same_report(budget: list[object]) -> None:
    write_samples("typical", X[:10])
    write_samples("other", X[10:])
    original = save("a.onnx", LAYERS, **WEIGHTS)
    flags = "--to=int8", "--samples=typical", "--check=other", "-o", "q.onnx"
    _, own = smalti("quantize", original, *flags, *budget).stdout.split("on 30 other samples:\n")
    assert "top-1 agrees" in own and 'MatMul "y"' in culprits(own)
    assert smalti("compare", original, "q.onnx", "other").stdout.split("samples:\n", 1)[1] == own


def test_the_exit_status_tells_of_the_tolerance_and_of_bad_samples() -> None:
    write_samples("in", X[:3])
    models = spoiled()
    assert "does not agree" in smalti("compare", *models, "in", "--tolerance=0.01", status=1).stdout
    assert "agrees within 1" in smalti("compare", *models, "--samples=in", "--tolerance=1").stdout
    assert "on 1 sample:" in smalti("compare", *models, "-i", "in/0.npy").stdout
    Path("in/1.npy").write_text("damaged")
    done = smalti("compare", *models, "in", status=2)
    assert "on 2 samples:" in done.stdout and "in/1.npy: " in done.stderr


def test_takes_an_engine_and_its_image_flags() -> None:
    smalti("build", DEMO / "shapes.onnx", "--mean=0.5", "-o", "e.smalti")
    report = smalti("compare", DEMO / "shapes.onnx", "e.smalti", DEMO / "sample.png").stdout
    assert "error 0.0e+00" in report and "(100%)" in report and "worst" not in report
    write_samples("in", X[:2])
    smalti("build", spoiled()[1], "--shape=x=1x32", "-o", "b.smalti")
    report = smalti("compare", "a.onnx", "b.smalti", "in").stdout
    assert list(culprits(report)) == ['MatMul "b"']


def test_pairs_ports_by_name_and_rounds_inputs() -> None:
    body = "{ d = Sub(p, q)  i = ArgMax(d) }"
    first = save("a.onnx", "(float[3] p, float[3] q) => (float[3] d, int64[1] i)" + body)
    second = save("b.onnx", "(float16[3] q, float16[3] p) => (int64[1] i, float16[3] d)" + body)
    report = smalti("compare", first, second, "-ip=1,1.0001,0", "-iq=0,0,0").stdout
    assert "d: relative L2 error 7.1e-05" in report and "i: equal in 0 of 1 element (0%)" in report


def test_a_nan_is_the_worst_and_its_node_is_named() -> None:
    ports = "(float[2] x) => (float[2] y)"
    first = save("a.onnx", ports + "{ a = Abs(x)  r = Sqrt(a)  y = Neg(r) }")
    second = save("b.onnx", ports + "{ r = Sqrt(x)  y = Neg(r) }")
    write_samples("in", np.array([[1, 4], [1, -4]], "f4"))
    report = smalti("compare", first, second, "in", "--tolerance=1e9", status=1).stdout
    assert section(report, "the worst samples") == ["  inf  in/1.npy: class 0 became NaN"]
    assert culprits(report) == {'Sqrt "r"': [np.inf, 0, np.inf]}


def test_a_mask_does_not_shift_the_blame() -> None:
    graph = """(float[n,32] x) => (float[n,32] y) {
        a = MatMul(x, A)  m = Add(a, M)  y = Max(m, Z) }"""
    rest = {"M": np.float32([-3e38] + [0] * 31), "Z": np.float32(-9)}
    first = save("a.onnx", graph, A=WEIGHTS["A"], **rest)
    second = save("b.onnx", graph, A=WEIGHTS["A"] + NOISE, **rest)
    write_samples("in", X[:2])
    assert list(culprits(smalti("compare", first, second, "in").stdout)) == ['MatMul "a"']


def test_says_why_it_has_no_nodes() -> None:
    first = save("a.onnx", "(float[2] x) => (float[2] y) { y = Neg(x) }")
    second = save("b.onnx", "(float[2] p) => (float[2] q) { q = Abs(p) }")
    report = smalti("compare", first, second, "-i", "1,-1").stdout
    assert "error 1.4e+00" in report and "no value has the same name in both" in report


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ("b.onnx", 2, "compared on samples"),
        ("in", 2, "in is a folder, where a second model is needed"),
        ("two.onnx in", 2, "differ in their number of inputs: 1 and 2"),
        ("list.onnx in", 3, 'output "y" is a sequence'),
        ("absent.onnx in", 2, "absent.onnx"),
    ],
)
def test_refuses_what_it_cannot_compare(words: str, status: int, complaint: str) -> None:
    write_samples("in", X[:1])
    save("two.onnx", "(float[2] x, float[2] z) => (float[2] y) { y = Add(x, z) }")
    save("list.onnx", "(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }")
    assert complaint in smalti("compare", spoiled()[0], *words.split(), status=status).stderr


def test_engines_that_prepare_images_differently_are_not_said_to_agree() -> None:
    smalti("build", DEMO / "shapes.onnx", "-o", "a.smalti")
    smalti("build", DEMO / "shapes.onnx", "--std", "0.1", "-o", "b.smalti")
    words = "compare", "a.smalti", "b.smalti", DEMO / "sample.png"
    assert "--std: the two engines differ" in smalti(*words, status=2).stderr
    smalti(*words, "--std", "1", "--tolerance", "1e-6")
