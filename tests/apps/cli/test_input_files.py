"""The command line's inputs, as people save them. Images are checked against Pillow."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from models.resampling import resampled
from tests.apps.cli.test_cli import model, scratch, smalti  # noqa: F401
from tests.conformance.image_files import FILES, LEVELS, bmp, bmp_header, pixels_of, png, saved

DEEP = np.random.default_rng(0).integers(0, 65536, (9, 13, 4), np.uint16)


def identity(port: str) -> object:
    return model(f"({port} x) => ({port} y) {{ y = Identity(x) }}")


def read(file: bytes, port: str = "uint8[h,w,3]", name: str = "picture") -> np.ndarray:
    Path(name).write_bytes(file)
    smalti("run", identity(port), "-i", name, "--device", "cpu", "-o", ".")
    return np.load("y.npy")


def complaint_about(file: bytes, status: int, port: str = "uint8[h,w,3]") -> str:
    Path("x.jfif").write_bytes(file)
    return smalti("run", identity(port), "-i", "x.jfif", "--device", "cpu", status=status).stderr


@pytest.mark.parametrize("name", sorted(FILES.keys() - {"ppm_of_10_bits"}))
def test_knows_a_format_by_its_contents(name: str) -> None:
    pixels = read(FILES[name], "uint8[1,h,w,4]")[0]
    np.testing.assert_array_equal(pixels, pixels_of(FILES[name], "RGBA"))


@pytest.mark.parametrize("name", ["png_alpha", "png_grey_alpha", "jpeg_cmyk"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_gives_the_inputs_channels(name: str, mode: str) -> None:
    pixels = read(FILES[name], f"uint8[h,w,{len(mode)}]", "misnamed.bmp")
    np.testing.assert_array_equal(pixels, pixels_of(FILES[name], mode))


@pytest.mark.parametrize(
    ("kind", "orientation", "endian"),
    [
        *(("JPEG", number, "<>"[number % 2]) for number in range(10)),
        ("PNG", 6, ">"),
        ("WEBP", 8, "<"),
    ],
)
def test_turns_a_photo_upright(kind: str, orientation: int, endian: str) -> None:
    exif = Image.Exif()
    exif.endian = endian
    exif.update({ExifTags.Base.Make: "A camera", ExifTags.Base.Orientation: orientation})
    file = saved("RGB", kind, exif=exif)
    np.testing.assert_array_equal(read(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_passes_over_damaged_exif() -> None:
    file = saved("RGB", "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01")
    np.testing.assert_array_equal(read(file), pixels_of(FILES["jpeg"], "RGB"))


def test_keeps_16_bits() -> None:
    grey, rgb = DEEP[..., :1], DEEP[..., :3]
    np.testing.assert_array_equal(Image.open(io.BytesIO(png(grey))), grey[..., 0])
    np.testing.assert_array_equal(read(png(grey), "float[h,w,1]"), np.float32(grey / 65535))
    np.testing.assert_array_equal(read(png(grey), "int32[h,w,3]"), grey.repeat(3, 2))
    np.testing.assert_array_equal(read(png(DEEP, interlaced=True), "uint16[h,w,4]"), DEEP)
    np.testing.assert_array_equal(read(png(rgb)), np.round(rgb / 257))
    assert read(b"P5 2 1 65535 \xff\xfe\0\1", "uint16[h,w,1]").tolist() == [[[65534], [1]]]
    assert 'input "x" is int16' in complaint_about(png(rgb), 2, "int16[h,w,3]")


def test_resizes_16_bits_without_losing_them() -> None:
    faint = png(np.full((40, 30, 1), 100, np.uint16))
    assert (read(faint, "uint16[5,7,3]") == 100).all()


@pytest.mark.parametrize("name", ["png", "jpeg", "jpeg_progressive", "webp", "bmp", "ppm"])
def test_says_that_a_file_is_cut_short(name: str) -> None:
    complaint = complaint_about(FILES[name][:-30], 2)
    assert "x.jfif: cannot decode" in complaint and "the file is cut short" in complaint


def many_scans() -> bytes:
    file = FILES["jpeg_progressive"]
    start = file.index(b"\xff\xda")
    scan = file[start : file.index(b"\xff\xc4", start)]
    # With no bits left for later scans, the first can be repeated without a warning.
    return file[:start] + (scan[:13] + b"\0" + scan[14:]) * 101 + b"\xff\xd9"


@pytest.mark.parametrize(
    ("file", "status", "cause"),
    [
        (b"", 2, "it is empty"),
        (b"<!DOCTYPE html>", 2, "none of JPEG, PNG"),
        (FILES["png"][:100] + b"?" + FILES["png"][101:], 2, "cannot decode the PNG image: IDAT"),
        (FILES["jpeg"][:-30] + b"\xff\xd9", 2, "premature end of data"),
        (png(LEVELS, size=(20000, 20000)), 3, "20000x20000, and the limit is 2^28 pixels"),
        (bmp(bmp_header(2**31 - 1, -(2**31), 24), b""), 3, "the limit is 2^28 pixels"),
        (many_scans(), 3, "over 100 scans"),
        (saved("RGB", "GIF"), 3, "but not GIF"),
        (saved("RGB", "TIFF"), 3, "but not TIFF"),
        (b"\0\0\0\x18ftypheic", 3, "but not HEIF"),
        (saved("RGB", "WEBP", save_all=True, append_images=[Image.new("RGB", (13, 9))]), 3, "anim"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_what_is_wrong_with_an_image(file: bytes, status: int, cause: str) -> None:
    assert cause in complaint_about(file, status)


def npy(values: list[float], dtype: str) -> bytes:
    file = io.BytesIO()
    np.save(file, np.array(values, dtype))
    return file.getvalue()


@pytest.mark.parametrize(
    ("values", "given", "element", "wanted"),
    [
        ([0.1, -1e-60, np.inf, np.nan, 3.4e38], "f8", "float", "f4"),
        ([0.1, 65504, 1e-7], "f8", "float16", "f2"),
        ([0.1], "f4", "float16", "f2"),
        ([-(2**31), 101], "i4", "int64", "i8"),
        ([-(2**31), 101], "i8", "int32", "i4"),
        ([3, 255], "f8", "uint8", "u1"),
        ([0, 1], "i8", "bool", "?"),
        ([0, 2**24], "i4", "float", "f4"),
    ],
)
def test_converts_an_array(values: list[float], given: str, element: str, wanted: str) -> None:
    converted = read(npy(values, given), f"{element}[n]", "x.npy")
    np.testing.assert_array_equal(converted, np.array(values, given).astype(wanted), strict=True)


@pytest.mark.parametrize(
    ("value", "given", "element"),
    [
        (1e39, "f8", "float"),
        (-7e4, "f4", "float16"),
        (2**31, "i8", "int32"),
        (-1, "i4", "uint8"),
        (0.5, "f8", "int64"),
        (np.nan, "f4", "int32"),
        (2**24 + 1, "i4", "float"),
        (2, "i4", "bool"),
    ],
)
def test_refuses_a_value_that_does_not_fit(value: float, given: str, element: str) -> None:
    Path("x.npy").write_bytes(npy([1, value], given))
    complaint = smalti("run", identity(f"{element}[n]"), "-i", "x.npy", status=2).stderr
    assert "x.npy: " in complaint and "element 1, " in complaint


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(
    ("old", "new"),
    [((97, 203), (16, 11)), ((5, 7), (23, 40)), ((1, 300), (5, 1)), ((9, 8), (9, 3))],
)
def test_resizes_as_the_filter_is_defined(
    channels: int, dtype: str, old: tuple[int, int], new: tuple[int, int]
) -> None:
    white = np.iinfo(dtype).max
    pixels = np.random.default_rng(0).choice([0, white // 3, white], (*old, channels)).astype(dtype)
    resized = read(png(pixels), f"{dtype}[{new[0]},{new[1]},{channels}]")
    assert np.abs(resized - resampled(pixels, *new)).max() <= 0.5 + 1e-6 * white


def test_fills_a_fixed_batch_with_an_image() -> None:
    pixels = pixels_of(FILES["png"], "RGB").transpose(2, 0, 1)
    np.testing.assert_array_equal(read(FILES["png"], "double[2,3,h,w]"), [pixels / 255] * 2)


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_turns_a_larger_photo_upright(orientation: int) -> None:
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = np.random.default_rng(0).integers(0, 256, (70, 45, 3), np.uint8)
    Image.fromarray(pixels).save(file, "PNG", exif=exif)
    np.testing.assert_array_equal(read(file.getvalue()), ImageOps.exif_transpose(Image.open(file)))
