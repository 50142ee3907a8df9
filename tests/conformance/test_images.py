"""ImageDecoder, against Pillow."""

import io
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.conformance.node_tests import write_data_set
from tests.conformance.test_contrib import verify
from tests.conformance.test_forms import parse

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8))
NO_PIXELS = np.zeros((0, 0, 3), np.uint8)


def saved(mode: str, kind: str, **options: bool) -> bytes:
    file = io.BytesIO()
    PICTURE.convert(mode).save(file, kind, **options)
    return file.getvalue()


EXACT = {
    "png": saved("RGB", "PNG"),
    "png_palette": saved("P", "PNG"),
    "bmp": saved("RGB", "BMP"),
    "bmp_palette": saved("P", "BMP"),
    "webp": saved("RGB", "WEBP"),
    "webp_lossless": saved("RGBA", "WEBP", lossless=True),
    "pbm": saved("1", "PPM"),
    "pgm": saved("L", "PPM"),
    "ppm": saved("RGB", "PPM"),
    "pgm_of_16_levels": b"P5\n# caf\xe9\n2 1\n15\n\x0f\x07",
    "ppm_of_10_bits": b"P6 1 1 1023 \x03\xff\x00\x00\x01\x00",
    "pbm_as_text": b"P1\r\n# four\r\n2 2\r\n10\r\n0 1",
    "pgm_as_text": b"P2 2 1 200\n100  199\n",
    "ppm_as_text": b"P3\n1 2\n255\n1 2 3 # first\n40 50 255\n",
}
ROUNDED = {"jpeg": saved("RGB", "JPEG"), "jpeg_progressive": saved("RGB", "JPEG", progressive=True)}


def check(cases: list[tuple[bytes, np.ndarray]], folder: Path, layout: str = "RGB") -> None:
    node = f'y = ImageDecoder<pixel_format = "{layout}">(x)'
    model = parse(20, f"(uint8[n] x) => (uint8[h,w,c] y) {{ {node} }}")
    onnx.save(model, folder / "model.onnx")
    for number, (file, pixels) in enumerate(cases):
        data_set = folder / f"test_data_set_{number}"
        write_data_set(data_set, model.graph, [np.frombuffer(file, np.uint8)], [pixels])
    verify(folder, folder / "cache")


@pytest.mark.parametrize("name", EXACT)
def test_a_format_is_decoded(name: str, tmp_path: Path) -> None:
    check([(EXACT[name], np.array(Image.open(io.BytesIO(EXACT[name])).convert("RGB")))], tmp_path)


def test_16_bits_are_scaled_to_bytes(tmp_path: Path) -> None:
    pixels = np.array([[[255] * 3, [16] * 3]], np.uint8)
    check([(b"P5 2 1 65535 \xff\xff\x10\x10", pixels)], tmp_path)


@pytest.mark.parametrize(
    ("layout", "pixels"),
    [("BGR", np.array(PICTURE)[..., ::-1]), ("Grayscale", np.atleast_3d(PICTURE.convert("L")))],
)
def test_a_layout_is_followed(layout: str, pixels: np.ndarray, tmp_path: Path) -> None:
    check([(EXACT["png"], pixels)], tmp_path, layout)


@pytest.mark.parametrize("name", EXACT | ROUNDED)
def test_a_file_cut_short_anywhere_has_no_pixels(name: str, tmp_path: Path) -> None:
    file = (EXACT | ROUNDED)[name]
    check([(file[:length], NO_PIXELS) for length in range(len(file))], tmp_path)
