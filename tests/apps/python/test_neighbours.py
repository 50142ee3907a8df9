"""The package beside ONNX's test runner, and beside libraries with their own LLVM and ONNX."""

import itertools
import os
import subprocess
import sys
import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import smalti.backend

ROOT = Path(__file__).parents[3]
USES = {
    "smalti": "s = smalti.InferenceSession(path); assert s.run(None, feed)[0].shape == (1, 8)",
    "onnx": "onnx.checker.check_model(onnx.load(path), full_check=True)",
    "onnxruntime": "onnxruntime.InferenceSession(path).run(None, feed)",
    "torch": "assert torch.nn.Conv2d(3, 4, 3)(torch.ones(3, 5, 5)).shape == (4, 3, 3)",
}
SHARED = """
ours = smalti.InferenceSession(path, device="cpu")
tensors = {name: torch.from_numpy(array) for name, array in feed.items()}
scores = torch.from_dlpack(ours.run_dlpack(None, tensors)[0])
expected = onnxruntime.InferenceSession(path).run(None, feed)[0]
numpy.testing.assert_allclose(scores.numpy(), expected, rtol=1e-3, atol=1e-5)
"""


def test_the_backend_takes_lists_names_and_small_formats() -> None:
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        model (float8e4m3fn[2] x) => (float y, float8e5m2[2] z) {
            f = Cast <to = 1> (x)  y = ReduceSum <keepdims = 0> (f)  z = Cast <to = 19> (x) }""")
    x = np.array([1.5, -4], onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN))
    assert smalti.backend.supports_device("CPU")
    for inputs in (x, [x], {"x": x}):
        outputs = smalti.backend.run_model(model, inputs)
        assert (outputs["y"], outputs[1].tolist()) == (-2.5, [1.5, -4])
        assert outputs[1].dtype.name == "float8_e5m2"


@pytest.mark.full
def test_onnxs_own_runner() -> None:
    """A sample of each kind of port; tests/conformance runs every case."""
    import onnx.backend.test

    with warnings.catch_warnings(action="ignore"):
        runner = onnx.backend.test.BackendTest(smalti.backend)
    kinds = "add|conv_with|sequence_insert|optional_get|string_concat|loop11|cast_FLOAT_to|top_k"
    result = unittest.TestResult()
    runner.include(f"^test_({kinds}).*_cpu$").test_suite.run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) > 30


@pytest.mark.full
@pytest.mark.parametrize("order", list(itertools.permutations(USES)), ids="-".join)
def test_shares_a_process_in_any_order(order: tuple[str, ...], tmp_path: Path) -> None:
    program = f"import numpy\npath = {str(ROOT / 'models/demo/shapes.onnx')!r}\n"
    program += "feed = {'image': numpy.ones((1, 3, 32, 32), 'f4')}\n"
    program += "".join(f"import {name}; {USES[name]}\n" for name in order) + SHARED
    # With an empty cache, so that our LLVM runs.
    changes = {"PYTHONPATH": str(ROOT / "build/python"), "SMALTI_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | changes, check=True)
