"""ImageDecoder, against Pillow."""

from collections.abc import Callable

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image

import smalti
from tests.apps.python.conftest import kernel_cache  # noqa: F401
from tests.conformance.image_files import FILES, LEVELS, pixels_of, png, saved

Decoder = Callable[[bytes], np.ndarray]


def decoder_to(layout: str) -> Decoder:
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 20]>
        model (uint8[n] x) => (uint8[h,w,c] y) {{ y = ImageDecoder<pixel_format = "{layout}">(x) }}
    """)
    session = smalti.InferenceSession(model.SerializeToString(), device="cpu", threads=1)
    return lambda file: session.run(None, {"x": np.frombuffer(file, np.uint8)})[0]


@pytest.fixture
def decode() -> Decoder:
    return decoder_to("RGB")


@pytest.mark.parametrize("name", FILES)
def test_a_format_is_decoded(name: str, decode: Decoder) -> None:
    np.testing.assert_array_equal(decode(FILES[name]), pixels_of(FILES[name], "RGB"), strict=True)


def test_16_bits_become_bytes(decode: Decoder) -> None:
    assert decode(b"P5 2 1 65535 \xff\xff\x10\x10").tolist() == [[[255] * 3, [16] * 3]]
    deep = png(LEVELS[..., :3].astype(np.uint16) * 256 + LEVELS[..., 1:])
    np.testing.assert_array_equal(decode(deep), pixels_of(deep, "RGB"), strict=True)


def test_a_layout_is_followed() -> None:
    file = FILES["png"]
    np.testing.assert_array_equal(decoder_to("BGR")(file), pixels_of(file, "RGB")[..., ::-1])
    np.testing.assert_array_equal(decoder_to("Grayscale")(file), pixels_of(file, "L"))


def test_orientation_is_not_applied(decode: Decoder) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    np.testing.assert_array_equal(decode(saved("RGB", "JPEG", exif=exif)), decode(FILES["jpeg"]))


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_short_anywhere_has_no_pixels(name: str, decode: Decoder) -> None:
    assert {decode(FILES[name][:length]).shape for length in range(len(FILES[name]))} == {(0, 0, 3)}


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_gives_an_image_or_a_refusal(name: str, decode: Decoder) -> None:
    random = np.random.default_rng(0)
    for _ in range(200):
        file = np.frombuffer(FILES[name], np.uint8).copy()
        file[random.integers(len(file))] ^= 1 << int(random.integers(8))
        try:
            assert decode(file.tobytes()).shape[2] == 3
        except smalti.Unsupported as error:
            assert "cannot decode" in str(error)
