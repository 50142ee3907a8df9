"""Forms of standard operators that ONNX's node tests lack, against ONNX Runtime and Pillow."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser

from tests.conformance.node_tests import write_data_set
from tests.conformance.test_contrib import reals, verify

IMAGES = reals(2, 3, 9, 11)
# Inside, across an edge, smaller than a pixel, far larger than the image, and outside it.
BOXES = np.array(
    [
        [1.2, 2.5, 17, 13.1],
        [-5, 9, 8.3, 30],
        [4, 4, 4.4, 4.1],
        [-150, -90, 260, 310],
        [40, 2, 50, 9],
    ],
    np.float32,
)
OWNERS = np.array([1, 0, 1, 0, 1])
VALID = 'strides = [2], auto_pad = "VALID", ceil_mode = 1'


def align(attributes: str) -> tuple:
    text = f"""(float[2,3,h,w] x, float[n,4] r, int64[n] b) => (float[n,3,2,3] y) {{
        y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5, {attributes}>
            (x, r, b) }}"""
    return 16, text, [IMAGES, BOXES, OWNERS]


def resize(mode: str) -> tuple:
    text = f"""(float[2,3,h,w] x) => (float[2,3,p,q] y) <float[4] s = {{1, 1, 0.5, 1.5}}> {{
        y = Resize<mode = "{mode}", coordinate_transformation_mode = "align_corners">
            (x, "", s) }}"""
    return 19, text, [IMAGES]


def scale(factor: float, length: int, declared: object = "w") -> tuple:
    text = f"""(float[1,{declared}] x) => (float[1,p] y) <float[2] s = {{1, {factor}}}> {{
        y = Resize<mode = "linear">(x, "", s) }}"""
    return 19, text, [np.linspace(0, 1, length, dtype="f")[None]]


def pool(node: str, length: int) -> tuple:
    return 22, f"(float[1,2,w] x) => (float[1,2,p] y) {{ y = {node}(x) }}", [reals(1, 2, length)]


def spread_nan(kernel: int, attributes: str) -> tuple:
    text = f"""(float[1,2,h,w] x, float[2,3,{kernel},3] k, float[3] b) => (float[1,3,p,q] y) {{
        y = ConvTranspose<{attributes}>(x, k, b) }}"""
    x = reals(1, 2, 3, 4)
    x[0, 0, 1, 1] = np.nan
    return 22, text, [x, reals(2, 3, kernel, 3), reals(3)]


def count(trips: int, condition: str) -> tuple:
    text = f"""(int64 n) => (int64[] y, int64[] rank) {{
        y, rank = Loop(n, "") <body = trip (int64[1] i, bool{condition} c)
            => (bool{condition} d, int64[1] o, int64 r) {{
            d = Identity(c)  o = Identity(i)  s = Shape(c)  r = Size(s) }}> }}"""
    return 17, text, [np.array(trips)]


def upper(locale: str) -> tuple:
    text = f"""(string[2] x) => (string[2] y) {{
        y = StringNormalizer<case_change_action = "UPPER", locale = "{locale}">(x) }}"""
    return 10, text, [np.array(["café", "iz"], object)]


def scan(direction: int) -> tuple:
    text = f"""(int64[3] n, float[3,2] s, float[3,4,2] x) => (float[3,2] t, float[3,4,2] y) {{
        t, y = Scan<num_scan_inputs = 1, directions = [{direction}],
            body = g (float[2] a, float[2] b)
            => (float[2] c, float[2] d) {{ c = Add(a, b)  d = Neg(c) }}>(n, s, x) }}"""
    return 8, text, [np.array([2, 4, 1]), reals(3, 2), reals(3, 4, 2)]


def unique(attributes: str) -> tuple:
    text = f"""(string[4,2] x) => (string[] y, int64[k] first, int64[m] inverse, int64[k] counts) {{
        y, first, inverse, counts = Unique<{attributes}>(x) }}"""
    words = [["pear", "é"], ["fig", "Z"], ["pear", "é"], ["", "fig"]]
    return 11, text, [np.array(words, object)]


# The opset, the graph and its inputs.
CASES = {
    "roi_align_adaptive": align('mode = "avg"'),
    "roi_align_adaptive_max": align('mode = "max"'),
    "roi_align_adaptive_old": align('coordinate_transformation_mode = "output_half_pixel"'),
    "roi_align_max": align('mode = "max", sampling_ratio = 2'),
    "max_roi_pool": (
        17,
        """(float[2,3,h,w] x, float[n,5] r) => (float[n,3,2,3] y) {
            y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, r) }""",
        [IMAGES, np.column_stack([OWNERS, BOXES]).astype(np.float32)],
    ),
    "resize_linear_fractional": resize("linear"),
    "resize_cubic_fractional": resize("cubic"),
    "resize_rounds_up_to_a_length": scale(0.7, 10),
    "resize_falls_short_of_a_length": scale(0.53, 100),
    "resize_falls_short_of_a_fixed_length": scale(0.59, 100, 100),
    "resize_is_clear_of_a_length": scale(0.53, 101),
    "valid_max_pool_rounds_up": pool(f"MaxPool<kernel_shape = [2], {VALID}>", 5),
    "valid_average_rounds_up": pool(f"AveragePool<kernel_shape = [2], {VALID}>", 5),
    "valid_pool_starts_no_window_outside": pool(f"LpPool<kernel_shape = [1], {VALID}>", 6),
    "pool_overhangs": pool("MaxPool<kernel_shape = [3], strides = [2]>", 2),
    "average_overhangs": pool("AveragePool<kernel_shape = [3], strides = [2]>", 2),
    "rounded_pool_does_not_fit": pool(f"MaxPool<kernel_shape = [3], {VALID}>", 1),
    "pool_does_not_fit": pool("MaxPool<kernel_shape = [4], strides = [2]>", 1),
    "pads_repeat_auto_pad": pool(
        'MaxPool<kernel_shape = [3], auto_pad = "SAME_UPPER", pads = [1, 1]>', 5
    ),
    "transposed_kernel_below_its_stride": (
        22,
        """(float[1,1,n] x, float[1,1,2] w) => (float[1,1,p] y) {
            y = ConvTranspose<strides = [3], auto_pad = "SAME_UPPER">(x, w) }""",
        [reals(1, 1, 4), reals(1, 1, 2)],
    ),
    "transposed_phases_of_unequal_length": spread_nan(3, "strides = [2, 2], pads = [1, 1, 1, 1]"),
    "transposed_phases_without_taps": spread_nan(2, "strides = [3, 4]"),
    "transposed_phases_with_holes": spread_nan(4, "strides = [3, 1], dilations = [2, 2]"),
    "counter_of_rank_one": count(3, ""),
    "counter_and_condition_of_rank_one": count(11, "[1]"),
    "case_in_ascii": upper("C"),
    "case_in_unicode": upper("C.UTF-8"),
    "attributes_without_effect": (
        21,
        """(float[1,2,4] x) => (float16[1,2,1] y)
            <float[2] c = {1, 2}, float half = {0.5}, int64[1] k = {1}, float[3] s = {1, 1, 2},
             float[6] roi = {0, 0, 0, 1, 1, 1}> {
            b = BatchNormalization<momentum = 0.5>(x, c, c, c, c)  d = Dropout<seed = 3>(b, half)
            r = Resize(d, roi, s)  t, i = TopK<sorted = 0>(r, k)
            m = ReduceSum<noop_with_empty_axes = 1>(t, k)  e = Add(t, m)
            y = Cast<to = 10>(e) }""",
        [reals(1, 2, 4)],
    ),
    "scan_lengths": scan(0),
    "scan_lengths_backwards": scan(1),
    "unique_strings": unique("sorted = 1"),
    "unique_string_rows": unique("axis = 0"),
    "unpool_to_an_odd_size": (
        18,
        """(float[2,3,9,11] x) => (float[2,3,9,11] y) {
            pooled, places = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            shape = Shape(x)
            y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(pooled, places, shape) }""",
        [IMAGES],
    ),
    "a_free_dimension_meets_an_empty_one": (
        18,
        "(float[2,k] a, float[0,3] b) => (float[2,3] y) { y = MatMul(a, b) }",
        [reals(2, 0), reals(0, 3)],
    ),
    "a_free_dimension_is_reshaped_to_an_empty_one": (
        18,
        """(float[n,3] x) => (float[3,0] y) <int64[2] shape = {3, 0}> {
            y = Reshape<allowzero = 1>(x, shape) }""",
        [reals(0, 3)],
    ),
    "a_free_dimension_broadcasts_with_an_empty_one": (
        18,
        "(float[n,3] a, float[0,3] b) => (float[0,3] y) { y = Add(a, b) }",
        [reals(1, 3), reals(0, 3)],
    ),
    "a_free_dimension_broadcasts_with_two_sizes": (
        18,
        """(float[n] x, float[3] a, float[4] b) => (float[3] y, float[4] z) {
            y = Add(x, a)  z = Add(x, b) }""",
        [reals(1), reals(3), reals(4)],
    ),
    "a_free_dimension_must_be_empty": (
        18,
        """(float[b,3,5] p, float[b,n,8] past, float[b,5,8] v) => (float[b,3,8] y) {
            c = Concat<axis = 1>(past, v)  y = MatMul(p, c) }""",
        [reals(2, 3, 5), reals(2, 0, 8), reals(2, 5, 8)],
    ),
    "suppression_of_constant_boxes": (
        18,
        """() => (int64[k,3] y) <float[1,3,4] boxes = {0, 0, 2, 2, 0, 0, 2, 3, 5, 5, 6, 6},
            float[1,1,3] scores = {0.5, 0.9, 0.7}, int64 most = {3}, float overlap = {0.5}> {
            y = NonMaxSuppression(boxes, scores, most, overlap) }""",
        [],
    ),
    "a_constant_recurrence_beside_a_count": (
        18,
        """(float[3] x) => (int64[1,k] y, float[2,1,1,1] h)
            <float[2,1,1] steps = {1, -2}, float[1,1,1] w = {0.5}> {
            y = NonZero(x)  h = RNN<hidden_size = 1>(steps, w, w) }""",
        [reals(3)],
    ),
    "grid_ties_round_before_they_reflect": (
        20,
        """(float[1,1,1,4] x, float[1,1,17,2] g) => (float[1,1,1,17] y) {
            y = GridSample<mode = "nearest", padding_mode = "reflection">(x, g) }""",
        [reals(1, 1, 1, 4), np.linspace([-4, 0], [4, 0], 17, dtype="f")[None, None]],
    ),
    "batch_norm_by_feature": (
        7,
        """(float[2,3,4] x, float[3,4] s, float[3,4] b, float[3,4] m, float[3,4] v)
            => (float[2,3,4] y) { y = BatchNormalization<spatial = 0>(x, s, b, m, v) }""",
        [reals(2, 3, 4), reals(3, 4), reals(3, 4), reals(3, 4), reals(3, 4) ** 2],
    ),
    "a_quotient_stays_exact_across_segments": (
        18,
        """(float[2,2] x, bool[2] keep) => (float[k,2] y)
            <float[2,2] w = {1, 0, 0, 1}, float c = {41}> {
            a = MatMul(x, w)  q = Div(a, c)  kept = Compress<axis = 0>(q, keep)
            y = Floor(kept) }""",
        [np.array([[41, 0], [82, 41]], "f"), np.array([True, True])],
    ),
    "statistics_in_float64": (
        23,
        """(float[3,8] x, float[8] s) => (float[3,8] y) {
            y = RMSNormalization<stash_type = 11>(x, s) }""",
        [reals(3, 8), reals(8)],
    ),
}


def parse(opset: int, graph: str) -> onnx.ModelProto:
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> model {graph}')


def check(model: onnx.ModelProto, inputs: list, expected: list, folder: Path) -> None:
    onnx.save(model, folder / "model.onnx")
    write_data_set(folder / "test_data_set_0", model.graph, inputs, expected)
    verify(folder, folder / "cache")


@pytest.mark.parametrize("name", CASES)
def test_a_form_agrees_with_onnx_runtime(name: str, tmp_path: Path) -> None:
    opset, graph, inputs = CASES[name]
    model = parse(opset, graph)
    feeds = {port.name: array for port, array in zip(model.graph.input, inputs, strict=True)}
    options = onnxruntime.SessionOptions()  # Its optimiser folds divisions into weights
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    check(model, inputs, expected, tmp_path)


def test_an_output_may_be_a_bare_name(tmp_path: Path) -> None:
    model = parse(18, "(float[n] x) => (float[n] y) { t = IsNaN(x)  y = Cast<to = 1>(t) }")
    model.graph.output.append(onnx.ValueInfoProto(name="t"))
    x = np.array([1, np.nan], "f")
    check(model, [x], [np.array([0, 1], "f"), np.array([False, True])], tmp_path)


def test_sparse_constants_are_filled_in(tmp_path: Path) -> None:
    def sparse(indices: list) -> onnx.SparseTensorProto:
        values = numpy_helper.from_array(np.array([5, 7], np.float32), "w")
        return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])

    model = parse(17, "(float[2,2] x) => (float[2,2] y) { y = Sum(x, w, c) }")
    model.graph.sparse_initializer.append(sparse([0, 3]))
    constant = helper.make_node("Constant", [], ["c"], sparse_value=sparse([[0, 1], [1, 1]]))
    model.graph.node.insert(0, constant)
    check(model, [np.ones((2, 2), "f")], [np.array([[6, 6], [1, 15]], "f")], tmp_path)


def test_a_long_sum_across_rows_keeps_its_digits(tmp_path: Path) -> None:
    """Added one by one in float32, a million tenths are 1% too many."""
    graph = "(float[n,8] x) => (float[1,8] y) { y = ReduceSum<axes = [0]>(x) }"
    terms = np.full((1_000_003, 8), 0.1, "f")
    check(parse(11, graph), [terms], [np.full((1, 8), 100_000.3, "f")], tmp_path)


def test_a_random_model_takes_an_empty_batch(tmp_path: Path) -> None:
    graph = "(float[n,4] x) => (float[n,4] y) { y = RandomUniformLike(x) }"
    check(parse(18, graph), [np.zeros((0, 4), "f")], [np.zeros((0, 4), "f")], tmp_path)
