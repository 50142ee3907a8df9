"""The generator, the judge and the runner themselves."""

import numpy as np
import onnx
import pytest

from tests.differential.case import FLOAT32, STORED, Case
from tests.differential.engine import Engine
from tests.differential.generate import SUBJECTS, generate
from tests.differential.judge import complaint, enclose
from tests.differential.judge.witnesses import Declined, run_onnxruntime
from tests.differential.shrink import shrink
from tests.differential.trial import Verdict, examine
from tests.differential.worker import Worker

NAN, INF = np.nan, np.inf

# A graph from x to y, its input, a right answer and a wrong one.
ANSWERS = {
    "a division folded into weights": (
        "(float[1,2] x) => (float[1,2] y) <float[2,2] w = {1, 0, 0, 1}, float c = {41}>"
        "{ a = MatMul(x, w)  z = Div(a, c)  y = Floor(z) }",
        [[41, 82]],
        [[1, 2]],
        [[0, 1]],
    ),
    "two roundings of a product": (
        "(float[3] x) => (float[3] y) <float c = {1e6}> { m = Mul(x, c)  y = Softmax(m) }",
        [0.1, 0.2, 0.3],
        [0, 0, 1],
        [0, 0, 1.001],
    ),
    "a negative distance from the minimum": (
        "(float[1] x) => (float[1] y) <float c = {1.3}> { e = Exp(x)  m = Mul(e, c)"
        "  least = ReduceMin(m)  d = Sub(m, least)  y = Sqrt(d) }",
        [0.7],
        [0],
        [NAN],
    ),
    "a flushed subnormal": (
        "(float[1] x) => (float[1] y) <float c = {1e-38}> { s = Add(x, c)  y = Log(s) }",
        [0],
        [-87.49823],
        [-INF],
    ),
    "a variance that cancels": (
        "(float[1,1,1,2] x) => (float[1,1,1,2] y) { y = MeanVarianceNormalization(x) }",
        [[[[10000, 10001]]]],
        [[[[-1, 1]]]],
        [[[[-0.9, 0.9]]]],
    ),
    "coordinates rounded to bfloat16": (
        "(float[1,2,3] x) => (float[1,1,3,2] y) <int64[4] size = {1, 1, 1, 3}>"
        "{ y = AffineGrid(x, size) }",
        [[[1, 0, 0], [0, 1, 0]]],
        [[[[-2 / 3, 0], [0, 0], [2 / 3, 0]]]],
        [[[[-0.66796875, 0], [0, 0], [0.66796875, 0]]]],
    ),
    "a skipped NaN": (
        "(float[2] x) => (float y) <float[2] w = {0, 1}> { y = MatMul(x, w) }",
        [NAN, 1],
        NAN,
        1,
    ),
    "more error than any order of a sum has": (
        "(float[3] x) => (float[1] y) { y = ReduceSum(x) }",
        [1e8, 1, -1e8],
        [0],
        [100],
    ),
    "the last bit of a lone product": (
        "(float[1] x) => (float[1] y) { y = Mul(x, x) }",
        [3],
        [9],
        [9.000001],
    ),
}


@pytest.mark.parametrize("fault", ANSWERS)
def test_the_judge_tells_right_from_wrong(fault):
    text, x, right, wrong = ANSWERS[fault]
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')
    case = Case(onnx.shape_inference.infer_shapes(model), {"x": np.array(x, FLOAT32)})
    assert not examine(case, [np.array(right, FLOAT32)])[1]
    assert examine(case, [np.array(wrong, FLOAT32)])[1]


def test_the_bounds_are_narrow():
    """An error of a thousandth is noticed in nine float32 outputs of ten."""
    noticed = []
    for case in map(generate, range(400)):
        try:
            outputs = dict(zip(case.outputs, run_onnxruntime(case.model, case.feed), strict=True))
        except Declined:
            continue
        for name, allowed in enclose(case, {}).items():
            y = outputs[name]
            if y.dtype == FLOAT32 and (np.isfinite(y) & (abs(y) > 1e-30)).any():
                with np.errstate(over="ignore"):
                    noticed.append(complaint(name, y * np.float32(1.001), allowed) is not None)
    assert len(noticed) > 100
    assert np.mean(noticed) > 0.9


def test_every_subject_makes_a_model_that_can_be_judged():
    for subject in sorted({it for subjects in SUBJECTS for it in subjects}):
        assert any(enclose(generate(seed, subject), {}) for seed in range(3)), subject


def test_a_seed_always_gives_the_same_case():
    assert all(generate(seed).model == generate(seed).model for seed in range(50))


def test_inputs_have_every_type_and_awkward_sizes():
    inputs = [it for seed in range(1000) for it in generate(seed).feed.values()]
    assert {it.dtype for it in inputs} == set(STORED)
    assert {size for it in inputs for size in it.shape} > {0, 1, 17}


def test_shrinking_keeps_what_fails_and_saves_it(tmp_path):
    def has_a_product(case):
        return any(node.op_type == "MatMul" for node in case.model.graph.node)

    shrink(generate(0, "attention"), has_a_product).save(tmp_path)
    assert [node.op_type for node in Case.load(tmp_path).model.graph.node] == ["MatMul"]


def test_a_worker_outlives_a_crash_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path))
    worker = Worker(Engine(), patience=0)
    assert worker.attempt((0, "Abs")).verdict == Verdict.HANG
    worker.patience = 120
    worker.process.kill()
    assert worker.attempt((0, "Abs")).verdict == Verdict.CRASH
    assert worker.attempt((0, "Abs")).verdict == Verdict.RIGHT
    worker.stop()
