"""ONNX Runtime's own operators, and opsets older than 7, against their owners' results."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from models.command import DEFAULT_BINARY
from tests.conformance.node_tests import write_data_set

EMULATED = DEFAULT_BINARY.with_name("smalti_emulated")
RANDOM = np.random.default_rng(0)
SCALE = np.array(0.02, np.float32)
ZERO = np.array(120, np.uint8)


def reals(*shape: int) -> np.ndarray:
    return RANDOM.normal(0, 0.5, shape).astype(np.float32)


def codes(*shape: int) -> np.ndarray:
    return RANDOM.integers(0, 256, shape, np.uint8)


def ints(values: object) -> np.ndarray:
    return np.array(values, np.int32)


TOKENS = reals(2, 3, 32)
ANGLES = [reals(16, 8), reals(16, 8)]
PADDING = ints([[1, 1, 1], [1, 1, 0]])
BYTES = [codes(2, 3, 4, 4), SCALE, ZERO]
HEADS = {"num_heads": 2}
GROUPED = {"num_heads": 2, "kv_num_heads": 1}
BLOCKS = {"K": 32, "N": 5, "block_size": 16}
PAST = [reals(2, 1, 4, 16), reals(2, 1, 4, 16)]
STALE_CACHE = np.concatenate([reals(2, 1, 3, 16), np.full((2, 1, 3, 16), np.nan, "f")], axis=2)

# Operator, inputs, the outputs to compare ("x"), only compute ("?") or omit ("-"), attributes.
# fmt: off
CASES = [
    ("Gelu", [TOKENS], "x", {}),
    ("BiasGelu", [TOKENS, reals(32)], "x", {}),
    ("FastGelu", [TOKENS, reals(32)], "x", {}),
    ("QuickGelu", [TOKENS], "x", {}),
    ("FusedMatMul", [TOKENS, reals(4, 32)], "x", {"transB": 1, "alpha": 0.5}),
    ("SimplifiedLayerNormalization", [TOKENS, reals(32)], "x", {}),
    ("SkipLayerNormalization", [TOKENS, reals(3, 32), reals(32), reals(32), reals(32)], "x--x", {}),
    ("SkipSimplifiedLayerNormalization", [TOKENS, reals(2, 3, 32), reals(32)], "x--x", {}),
    ("EmbedLayerNormalization", [PADDING * 3, PADDING, reals(5, 8), reals(4, 8), reals(2, 8),
                                 reals(8), reals(8), PADDING], "xxx", {}),
    ("MatMulNBits", [TOKENS, codes(5, 2, 8), reals(10)], "x", BLOCKS | {"bits": 4}),
    ("MatMulNBits", [TOKENS, codes(5, 2, 8), reals(5, 2), codes(5), None, reals(5)], "x",
     BLOCKS | {"bits": 4}),
    ("MatMulNBits", [TOKENS, codes(5, 2, 16), reals(5, 2) / 16], "x", BLOCKS | {"bits": 8}),
    ("GatherBlockQuantized", [codes(4, 16), ints([3, -4]), reals(4, 2), codes(4, 1)], "x",
     {"block_size": 16}),
    ("MatMulIntegerToFloat", [codes(3, 8), codes(8, 4), SCALE, reals(4) / 64, ZERO, codes(4),
                              reals(4)], "x", {}),
    ("DynamicQuantizeMatMul", [TOKENS, codes(32, 4), SCALE, ZERO, reals(4)], "x", {}),
    ("QGemm", [codes(3, 8), SCALE, ZERO, codes(4, 8), SCALE, ZERO, ints([1, -900, 3, 70]),
               SCALE * 7, ZERO], "x", {"transB": 1}),
    ("QLinearAdd", [*BYTES, codes(4), SCALE * 0.77, ZERO, SCALE * 1.913, ZERO], "x", {}),
    ("QLinearMul", [*BYTES, codes(4), SCALE, ZERO, SCALE * 1.913, ZERO], "x", {}),
    ("QLinearSigmoid", [*BYTES, SCALE, ZERO], "x", {}),
    ("QLinearGlobalAveragePool", [*BYTES, SCALE * 0.913, ZERO], "x", {}),
    ("RotaryEmbedding", [TOKENS, np.array([5]), *ANGLES], "x", {}),
    ("RotaryEmbedding", [TOKENS, PADDING.astype(np.int64) * 7, reals(16, 4), reals(16, 4)], "x",
     HEADS | {"rotary_embedding_dim": 8, "interleaved": 1}),
    ("Attention", [TOKENS, reals(32, 48), reals(48), ints([3, 2])], "x", HEADS),
    ("Attention", [TOKENS, reals(32, 48), reals(48), None, reals(2, 2, 2, 4, 8)], "xx",
     HEADS | {"unidirectional": 1}),
    ("QAttention", [codes(2, 3, 8), codes(8, 12), reals(12), SCALE, SCALE / 4, PADDING, ZERO, ZERO],
     "x", HEADS),
    ("MultiHeadAttention", [TOKENS, reals(2, 3, 32), reals(2, 3, 16), reals(80), PADDING,
                            reals(1, 2, 3, 3)], "x", HEADS | {"scale": 0.5}),
    ("GroupQueryAttention", [reals(2, 3, 64), None, None, None, None, ints([2, 2]), ints(3),
                             *ANGLES], "xxx", GROUPED | {"do_rotary": 1, "local_window_size": 2}),
    ("GroupQueryAttention", [reals(2, 1, 32), reals(2, 1, 16), reals(2, 1, 16), *PAST, ints([4, 2]),
                             ints(5), *ANGLES], "xxx", GROUPED | {"do_rotary": 1, "softcap": 0.5}),
    # Fewer or more queries than new keys, with and without a past and a mask.
    *[("MultiHeadAttention", [reals(2, queries, 16), reals(2, keys, 16), reals(2, keys, 16), *rest],
       "xxx" if len(rest) > 2 else "x", {"num_heads": 1, "unidirectional": 1})
      for queries, keys, rest in [(1, 4, []), (3, 5, []), (3, 2, []), (2, 3, [None, PADDING]),
                                  (1, 3, [None] * 3 + PAST), (2, 3, [None] * 3 + PAST)]],
    ("GroupQueryAttention", [reals(2, 3, 64), None, None, None, None, ints([2, 1]), ints(3)], "xxx",
     GROUPED),
    # A fixed buffer, whose unused part holds NaNs.
    ("GroupQueryAttention", [reals(2, 1, 64), None, None, *[STALE_CACHE] * 2, ints([2, 1]),
                             ints(3)], "x??", GROUPED),
    # What exporters write, and that changes nothing.
    ("GroupQueryAttention", [reals(2, 3, 64), None, None, None, None, ints([2, 2]), ints(3),
                             *ANGLES], "xxx",
     GROUPED | {"do_rotary": 0, "rotary_interleaved": 1, "smooth_softmax": -1, "qk_output": 0,
                "local_window_size": -1, "k_quant_type": "NONE", "causal": 1}),
    ("MatMulNBits", [TOKENS, codes(5, 2, 8), reals(10)], "x", BLOCKS | {"accuracy_level": 1}),
    ("SimplifiedLayerNormalization", [TOKENS, reals(32)], "x", {"axis": -1, "stash_type": 1}),
    ("Attention", [TOKENS, reals(32, 48), reals(48)], "x",
     HEADS | {"mask_filter_value": -1e30, "do_rotary": 0, "past_present_share_buffer": 0}),
    # Attention sinks: in a prefill with padding or a window, after a past, and in a fixed buffer.
    *[("GroupQueryAttention", [reals(2, 3, 64), None, None, None, None, ints([2, last]), ints(3),
                               *[None] * 4, reals(2)], "xxx", GROUPED | {"local_window_size": size})
      for last, size in [(1, -1), (2, 2)]],
    ("GroupQueryAttention", [reals(2, 1, 64), None, None, *PAST, ints([4, 2]), ints(5), *ANGLES,
                             None, reals(2, 2, 1, 5), reals(2) * 4], "xxx",
     GROUPED | {"do_rotary": 1, "softcap": 0.5}),
    ("GroupQueryAttention", [reals(2, 1, 64), None, None, *[STALE_CACHE] * 2, ints([2, 1]),
                             ints(3)], "x??", GROUPED | {"smooth_softmax": 1}),
]
# fmt: on


def verify(folder: Path, cache: Path, emulated: str = "", *flags: str) -> None:
    binary = os.environ.get("SMALTI_BINARY", DEFAULT_BINARY)
    device = emulated or os.environ.get("SMALTI_TEST_DEVICE", "cpu")
    command = [EMULATED if emulated else binary, "verify", "--device", device, *flags, folder]
    environment = os.environ | {"SMALTI_CACHE_DIR": str(cache)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAIL")]
    assert (result.returncode, failures) == (0, []), result.stderr


def model_of(case: tuple, fed: int = 1) -> onnx.ModelProto:
    """The first `fed` of the operator's inputs are the model's, and the rest are constants."""
    operator, inputs, wanted, attributes = case
    names = ["" if array is None else f"x{k}" for k, array in enumerate(inputs)]
    results = ["" if mark == "-" else f"y{k}" for k, mark in enumerate(wanted)]
    domain = "" if operator == "SimplifiedLayerNormalization" else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
            for it, name in zip(inputs[:fed], names, strict=False)
        ],
        [helper.make_empty_tensor_value_info(f"y{k}") for k, it in enumerate(wanted) if it == "x"],
        [
            numpy_helper.from_array(np.asarray(array), name)
            for array, name in zip(inputs[fed:], names[fed:], strict=True)
            if name
        ],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def results_of(case: tuple, fed: int = 1) -> list[np.ndarray]:
    session = onnxruntime.InferenceSession(model_of(case, fed).SerializeToString())
    return session.run(None, {f"x{k}": it for k, it in enumerate(case[1][:fed])})


def write_folder(folder: Path, case: tuple, expected: list[np.ndarray], fed: int = 1) -> None:
    model = model_of(case, fed)
    for output, array in zip(model.graph.output, expected, strict=True):
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    onnx.save(model, folder / "model.onnx")
    write_data_set(folder / "test_data_set_0", model.graph, case[1][:fed], expected)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_operator_agrees_with_onnx_runtime(case: tuple, tmp_path: Path) -> None:
    write_folder(tmp_path, case, results_of(case))
    verify(tmp_path, tmp_path / "cache")


@pytest.mark.parametrize("epsilon", [{}, {"qk_norm_epsilon": 0.25}])
def test_queries_and_keys_are_normalised_before_they_turn(epsilon: dict, tmp_path: Path) -> None:
    """ONNX Runtime's CPU has no q_norm_weight, so it is given operands that NumPy normalised."""
    operands, weights = [reals(2, 1, 32) / 100, reals(2, 1, 16) / 100], [reals(16), reals(16)]
    normalised = []
    for operand, weight in zip(operands, weights, strict=True):
        heads = operand.reshape(-1, 16)
        squares = (heads**2).mean(1, keepdims=True) + epsilon.get("qk_norm_epsilon", 1e-6)
        normalised.append((heads / np.sqrt(squares) * weight).reshape(operand.shape))
    rest = [reals(2, 1, 16), *PAST, ints([4, 2]), ints(5), *ANGLES]
    attributes = GROUPED | {"do_rotary": 1}
    expected = results_of(("GroupQueryAttention", normalised + rest, "xxx", attributes))
    inputs = operands + rest + [None] * 5 + weights
    write_folder(tmp_path, ("GroupQueryAttention", inputs, "xxx", attributes | epsilon), expected)
    verify(tmp_path, tmp_path / "cache")


def test_pytorchs_opset_6_exports_pass(tmp_path: Path) -> None:
    verify(Path(onnx.__file__).parent / "backend/test/data/pytorch-converted", tmp_path)
