"""build_engine and quantize_model."""

import signal
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import pytest
from small_models import DEMO

import smalti
from models.reference import relative_l2

IMAGES = np.random.default_rng(0).random((24, 1, 3, 32, 32), np.float32)
SAMPLES = [{"image": image} for image in IMAGES[:16]]


def error_of(path: Path, images: np.ndarray, original: Path = DEMO) -> float:
    def scores(model: Path) -> np.ndarray:
        session = smalti.InferenceSession(model, device="cpu")
        return np.array([session.run(None, {"image": image})[0] for image in images])

    return relative_l2(scores(path), scores(original))


def quantize(path: Path, original: Path = DEMO, **given: Any) -> smalti.BudgetReport:  # noqa: ANN401
    usual = {"to": "int8", "max_error": 1, "samples": SAMPLES, "device": "cpu"}
    return smalti.quantize_model(original, path, **usual | given)


def write_linear_chain(path: Path) -> Path:
    """Each node adds about the same error to every sample, unlike in front of a softmax."""
    nodes = " ".join(f"x{n + 1} = MatMul(x{n}, W{n})" for n in range(6))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        chain (float[1,3,32,32] image) => (float[1,3,32,32] x6) {{ x0 = Relu(image) {nodes} }}""")
    for n, noise in enumerate(np.random.default_rng(1).normal(size=(6, 32, 32))):
        rotation = np.linalg.qr(noise)[0].astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(rotation, f"W{n}"))
    onnx.save(model, path)
    return path


def test_a_tighter_budget_quantizes_fewer_nodes(tmp_path: Path) -> None:
    path, chain = tmp_path / "q.onnx", write_linear_chain(tmp_path / "chain.onnx")
    loose = quantize(path, chain, samples=iter(SAMPLES))
    assert loose.chosen.error == pytest.approx(error_of(path, IMAGES[1:16:2], chain), rel=1e-3)
    budget = 0.7 * loose.chosen.bound
    tight = quantize(path, chain, max_error=budget)
    counts = [sum(node.precision == "int8" for node in it.nodes) for it in (tight, loose)]
    assert 0 < counts[0] < counts[1]
    assert 0 < error_of(path, IMAGES[16:], chain) <= budget
    assert tight.chosen in tight.tried
    assert (tight.device, tight.sensitivity_to, tight.samples_set_aside) == ("cpu", "int8", 8)
    assert tight.nodes[0].sensitivity == max(node.sensitivity for node in tight.nodes) > 0
    assert [it.relative_error for it in tight.errors] == [tight.chosen.error]


def test_an_engine_has_the_error_that_is_reported(tmp_path: Path) -> None:
    path = tmp_path / "e.smalti"
    check = [{"image": image} for image in IMAGES[16:]]
    given = {"samples": SAMPLES, "check": check, "shapes": {"image": [1, 3, 32, 32]}}
    report = smalti.build_engine(DEMO, path, max_error=0.5, device="cpu", wide="*/Gemm", **given)
    assert report.samples_searched == 16
    assert report.chosen.error == pytest.approx(error_of(path, IMAGES[16:]), rel=0.01, abs=1e-5)
    assert "int8" in report.tried[1].summary
    assert [node.sensitivity for node in report.nodes if node.node.startswith("Gemm")] == [0]


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ({"max_error": float("nan")}, smalti.InvalidInput, "must be finite and above zero"),
        ({"max_error": 2e-6}, smalti.Unsupported, "cannot be met"),
        ({"samples": []}, smalti.InvalidInput, "needs --samples"),
        ({"samples": SAMPLES[:7]}, smalti.InvalidInput, "at least 8 different samples"),
        ({"samples": IMAGES}, TypeError, "a sample is a dict"),
        ({"samples": [{"picture": IMAGES[0]}]}, smalti.InvalidInput, "no input 'picture'"),
        ({"to": "int2"}, smalti.InvalidInput, "give int8, fp8 or int4"),
        ({"precision": "half"}, smalti.InvalidInput, "give fp32"),
    ],
)
def test_refusals(tmp_path: Path, given: dict[str, Any], kind: type, message: str) -> None:
    with pytest.raises(kind, match=message):
        quantize(tmp_path / "q.onnx", **given)
    assert not list(tmp_path.iterdir())


def test_a_signal_ends_the_search(tmp_path: Path) -> None:
    many = np.random.default_rng(1).random((2000, 1, 3, 32, 32), np.float32)
    samples = [{"image": image} for image in many]
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            quantize(tmp_path / "q.onnx", samples=samples)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert not list(tmp_path.iterdir())
