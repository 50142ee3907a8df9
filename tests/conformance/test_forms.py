"""Forms of standard operators that ONNX's node tests lack, against ONNX Runtime and Pillow."""

import io
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser
from PIL import Image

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
    "scan_lengths": scan(0),
    "scan_lengths_backwards": scan(1),
    "unique_strings": unique("sorted = 1"),
    "unique_string_rows": unique("axis = 0"),
    "batch_norm_by_feature": (
        7,
        """(float[2,3,4] x, float[3,4] s, float[3,4] b, float[3,4] m, float[3,4] v)
            => (float[2,3,4] y) { y = BatchNormalization<spatial = 0>(x, s, b, m, v) }""",
        [reals(2, 3, 4), reals(3, 4), reals(3, 4), reals(3, 4), reals(3, 4) ** 2],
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
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    check(model, inputs, expected, tmp_path)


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


DECODER = '(uint8[n] x) => (uint8[h,w,c] y) { y = ImageDecoder<pixel_format = "%s">(x) }'


@pytest.mark.parametrize("layout", ["RGB", "BGR", "Grayscale"])
def test_a_png_is_decoded_in_each_layout(layout: str, tmp_path: Path) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.save(file, "PNG")
    grey = np.array(image.convert("L"))[..., None]
    expected = {"RGB": pixels, "BGR": pixels[..., ::-1], "Grayscale": grey}[layout]
    check(parse(20, DECODER % layout), [np.array(file.getbuffer())], [expected], tmp_path)


@pytest.mark.parametrize(
    ("content", "row"),
    [
        (b"P5\n# caf\xe9\n2 1\n15\n\x0f\x07", [[255] * 3, [119] * 3]),
        (b"P5 2 1 65535 \xff\xff\x10\x10", [[255] * 3, [16] * 3]),
        (b"P6 1 1 1023 \x03\xff\x00\x00\x01\x00", [[255, 0, 64]]),
    ],
)
def test_pgm_and_ppm_are_scaled_to_bytes(content: bytes, row: list, tmp_path: Path) -> None:
    file = np.frombuffer(content, np.uint8)
    check(parse(20, DECODER % "RGB"), [file], [np.array([row], np.uint8)], tmp_path)


@pytest.mark.parametrize("content", [b"\x89PNG\r\n\x1a\n\0\0", b"P6 4 4 255 abc"])
def test_a_damaged_image_has_no_pixels(content: bytes, tmp_path: Path) -> None:
    file = np.frombuffer(content, np.uint8)
    check(parse(20, DECODER % "RGB"), [file], [np.zeros((0, 0, 3), np.uint8)], tmp_path)
