"""The operators that ONNX defines by function bodies, at the types and sizes where those fail."""

from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.conformance.test_contrib import reals
from tests.conformance.test_forms import check, parse


def floats(values: object) -> np.ndarray:
    return np.array(values, "f")


def halves(values: object) -> np.ndarray:
    return np.array(values, np.float16)


def normalise(x: np.ndarray, attributes: str = "") -> tuple:
    name = {"e": "float16", "f": "float", "d": "double"}[x.dtype.char]
    graph = f"""({name}[n,c,h,w] x) => ({name}[n,c,h,w] y) {{
        y = MeanVarianceNormalization{attributes}(x) }}"""
    axes = (3,) if attributes else (0, 2, 3)
    deviations = x.astype("d") - x.astype("d").mean(axes, keepdims=True)
    y = deviations / (deviations.std(axes, keepdims=True) + 1e-9)
    return graph, [x], [y.astype(x.dtype)]


def grid(size: list[int], corners: int, name: str = "float", dtype: str = "f") -> tuple:
    rank = len(size) - 2
    graph = f"""({name}[n,{rank},{rank + 1}] theta) => ({name}[] y)
        <int64[{len(size)}] size = {{{str(size)[1:-1]}}}> {{
        y = AffineGrid<align_corners = {corners}>(theta, size) }}"""
    theta = reals(size[0], rank, rank + 1).astype(dtype)
    lines = [
        np.linspace(1, -1, n)[::-1] if corners else (2 * np.arange(n) + 1) / max(n, 1) - 1
        for n in size[2:]
    ]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return graph, [theta], [np.einsum("nij,...j->n...i", theta, points).astype(dtype)]


def quantise(x: list[float], codes: list[int], scale: float, zero: int) -> tuple:
    graph = """(float[n] x) => (uint8[n] q, float s, uint8 z) {
        q, s, z = DynamicQuantizeLinear(x) }"""
    return graph, [floats(x)], [np.array(codes, "B"), floats(scale), np.array(zero, "B")]


def window(name: str, periodic: int, expected: np.ndarray) -> tuple:
    graph = f"""(float[n] x) => (double[n] y) {{ n = Size(x)
        y = {name}Window<periodic = {periodic}, output_datatype = 11>(n) }}"""
    return graph, [np.zeros(len(expected), "f")], [expected]


def rotation(x: np.ndarray, y: np.ndarray) -> tuple:
    graph = """(float[1,s,4] x, float[1,s,1] c, float[1,s,1] t) => (float[1,s,4] y) {
        y = RotaryEmbedding<num_heads = 1, rotary_embedding_dim = 2>(x, c, t) }"""
    return graph, [x, np.zeros_like(x[..., :1]), np.ones_like(x[..., :1])], [y]


def causal_conv(x: list[float], y: list[float], present: list[float]) -> tuple:
    graph = """(float[1,1,t] x) => (float[1,1,t] y, float[1,1,2] present)
        <float[1,1,3] w = {100, 10, 1}, float[1,1,2] past = {1, 2}> {
        y, present = CausalConvWithState(x, w, "", past) }"""
    return graph, [floats([[x]])], [floats([[y]]), floats([[present]])]


MANY = 70_000  # More than a float16 can count

# The graph, its inputs and its outputs.
CASES = {
    "norm_of_large_values": normalise(floats([10000, 10001, 10002, 10003]).reshape(1, 1, 2, 2)),
    "norm_at_the_last_bit": normalise(floats([0, 1, 2, 3]).reshape(1, 1, 2, 2) + 2**23),
    "norm_of_equal_values": normalise(np.full((3, 2, 7, 5), 0.1, "f")),
    "norm_of_halves": normalise(halves(reals(2, 3, 4, 5) * 2000), "<axes = [-1]>"),
    "norm_of_doubles": normalise(reals(2, 3, 4, 5).astype("d") + 1e9),
    "norm_of_nothing": (normalise(reals(1, 1, 1, 2))[0], [reals(0, 2, 3, 3)], [reals(0, 2, 3, 3)]),
    "grid_of_one_image": grid([1, 3, 2, 2], 0),
    "grid_of_one_row": grid([2, 3, 1, 4], 1),
    "grid_of_one_voxel": grid([1, 1, 1, 1, 1], 0),
    "grid_of_a_flat_volume": grid([2, 1, 3, 1, 2], 1, "double", "d"),
    "grid_of_halves": grid([2, 1, 2, 3000], 0, "float16", "e"),
    "grid_of_no_rows": grid([2, 1, 0, 3], 0),
    "quantised_zeros": quantise([0, 0], [0, 0], 1, 0),
    "quantised_nothing": quantise([], [], 1, 0),
    "quantised_negatives": quantise([-255, -51], [0, 204], 1, 255),
    "hann_of_one": window("Hann", 0, np.hanning(1)),
    "hann_of_none": window("Hann", 1, np.hanning(0)),
    "hann": window("Hann", 1, np.hanning(401)[:-1]),
    "blackman": window("Blackman", 0, np.blackman(9)),
    "crop_to_an_int32_shape": (
        """(float[h,w] x) => (float[2,4] y) <int32[2] s = {4, 2}> {
            y = CenterCropPad<axes = [-1, 0]>(x, s) }""",
        [floats([[1], [2], [3], [4], [5]])],
        [floats([[0, 2, 0, 0], [0, 3, 0, 0]])],
    ),
    "mean_of_many_half_losses": (
        """(float16[n,2] x, int32[n] t) => (float16 y) {
            y = NegativeLogLikelihoodLoss<ignore_index = -100>(x, t) }""",
        [np.full((MANY, 2), -2, "e"), np.array([1] * (MANY - 1) + [-100], "i")],
        [halves(2)],
    ),
    "cross_entropy_of_nothing": (
        """(float[n,3] x, int64[n] t) => (float y, float[n,3] p) {
            y, p = SoftmaxCrossEntropyLoss<reduction = "sum">(x, t) }""",
        [reals(0, 3), np.zeros(0, "q")],
        [floats(0), reals(0, 3)],
    ),
    "rotation": rotation(floats([[[1, 2, 3, 4]]]), floats([[[-2, 1, 3, 4]]])),
    "rotation_of_no_tokens": rotation(reals(1, 0, 4), reals(1, 0, 4)),
    "causal_conv_of_one_token": causal_conv([3], [123], [2, 3]),
    "causal_conv_of_no_tokens": causal_conv([], [], [1, 2]),
    "linear_attention_of_no_tokens": (
        """(float[1,t,2] x, float[1,1,2,2] past) => (float[1,t,2] y, float[1,1,2,2] present) {
            y, present = LinearAttention<update_rule = "linear", q_num_heads = 1, kv_num_heads = 1>
                (x, x, x, past) }""",
        [reals(1, 0, 2), np.ones((1, 1, 2, 2), "f")],
        [reals(1, 0, 2), np.ones((1, 1, 2, 2), "f")],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_the_right_values(name: str, tmp_path: Path) -> None:
    graph, inputs, expected = CASES[name]
    check(parse(27, graph), inputs, expected, tmp_path)


def test_linear_attention_loops_over_more_tokens_than_are_unrolled(tmp_path: Path) -> None:
    model = parse(
        27,
        """(float[b,t,12] q, float[b,t,6] k, float[b,t,4] v, float[b,t,6] g, float[b,t,1] r)
            => (float[b,t,8] y, float[b,2,3,2] s) {
            y, s = LinearAttention<q_num_heads = 4, kv_num_heads = 2>(q, k, v, "", g, r) }""",
    )
    inputs = [reals(2, 11, width) for width in (12, 6, 4, 6, 1)]
    expected = ReferenceEvaluator(model).run(None, dict(zip("qkvgr", inputs, strict=True)))
    check(model, inputs, expected, tmp_path)


def test_flex_attention_takes_a_negative_scale_and_large_halves(tmp_path: Path) -> None:
    model = parse(
        27,
        """(float16[1,1,2,1] x) => (float16[1,1,2,1] y) {
            y = ai.onnx.preview.FlexAttention<scale = -1.0>(x, x, x) }""",
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.preview", 1))
    x = halves([300, -400]).reshape(1, 1, 2, 1)
    check(model, [x], [x[:, :, ::-1]], tmp_path)
