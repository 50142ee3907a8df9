"""Image files of every kind, from Pillow or, where that cannot write them, from here."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

LEVELS = np.random.default_rng(0).integers(0, 256, (9, 13, 4), np.uint8)
PICTURE = Image.fromarray(LEVELS)
_ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
_ADAM7 += [(1, 0, 2, 1)]


def saved(mode: str, kind: str, **options: object) -> bytes:
    file = io.BytesIO()
    if mode == "CMYK":
        Image.frombytes(mode, PICTURE.size, LEVELS.tobytes()).save(file, kind, **options)
    elif mode == "P":
        PICTURE.convert("RGB").quantize(2 ** options.get("bits", 8)).save(file, kind, **options)
    else:
        PICTURE.convert(mode).save(file, kind, **options)
    return file.getvalue()


def pixels_of(file: bytes, mode: str) -> np.ndarray:
    return np.atleast_3d(Image.open(io.BytesIO(file)).convert("RGBA").convert(mode))


def png(levels: np.ndarray, interlaced: bool = False, size: tuple[int, int] | None = None) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = levels.shape
    stored = levels.astype(levels.dtype.newbyteorder(">"))
    passes = [stored[y::down, x::across] for y, x, down, across in _ADAM7]
    rows = [b"\0" + row.tobytes() for rows in (passes if interlaced else [stored]) for row in rows]
    kind = [0, 4, 2, 6][channels - 1]
    facts = *(size or (width, height)), 8 * levels.itemsize, kind, 0, 0, interlaced
    bodies = [b"IHDR" + struct.pack(">IIBBBBB", *facts), b"IDAT" + zlib.compress(b"".join(rows))]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [*bodies, b"IEND"]))


def bmp(header: bytes, pixels: bytes, colours: bytes = b"") -> bytes:
    start = 14 + len(header) + len(colours)
    return b"BM" + struct.pack("<III", start + len(pixels), 0, start) + header + colours + pixels


def bmp_header(width: int, height: int, bits: int, compression: int = 0, *masks: int) -> bytes:
    facts = 40 + 4 * len(masks), width, height, 1, bits, compression
    return struct.pack(f"<IiiHHI20x{len(masks)}I", *facts, *masks)


_NOISE = np.random.default_rng(1).bytes(1024)
_RGB565 = struct.pack("<3I", 0xF800, 0x7E0, 0x1F)

FILES = {
    "png": saved("RGB", "PNG"),
    "png_alpha": saved("RGBA", "PNG"),
    "png_grey": saved("L", "PNG"),
    "png_grey_alpha": saved("LA", "PNG"),
    "png_1_bit": saved("1", "PNG"),
    "png_palette": saved("P", "PNG"),
    "png_palette_of_4": saved("P", "PNG", bits=2),
    "png_palette_alpha": saved("P", "PNG", transparency=_NOISE[:100]),
    "png_transparent_colour": saved("RGB", "PNG", transparency=tuple(LEVELS[0, 0, :3].tolist())),
    "png_interlaced": png(LEVELS, interlaced=True),
    "jpeg": saved("RGB", "JPEG"),
    "jpeg_progressive": saved("RGB", "JPEG", progressive=True),
    "jpeg_422": saved("RGB", "JPEG", subsampling=1),
    "jpeg_rgb": saved("RGB", "JPEG", keep_rgb=True),
    "jpeg_grey": saved("L", "JPEG"),
    "jpeg_cmyk": saved("CMYK", "JPEG"),
    "jpeg_ycck": saved("CMYK", "JPEG").replace(b"Adobe\0d\0\0\0\0\0", b"Adobe\0d\0\0\0\0\2"),
    "jpeg_stray_bytes": saved("RGB", "JPEG").replace(b"\xff\xda", b"\0\0\xff\xda"),
    "webp": saved("RGB", "WEBP"),
    "webp_alpha": saved("RGBA", "WEBP"),
    "webp_lossless": saved("RGBA", "WEBP", lossless=True),
    "bmp": saved("RGB", "BMP")[:-1],  # Without the last row's padding, which is never read
    "bmp_32_bits": saved("RGBA", "BMP"),
    "bmp_palette": bmp(bmp_header(4, 3, 8), _NOISE[:12], _NOISE),
    "bmp_1_bit": bmp(bmp_header(32, 3, 1), _NOISE[:12], _NOISE[:8]),
    "bmp_4_bits": bmp(bmp_header(7, 3, 4), _NOISE[:12], _NOISE[:64]),
    "bmp_555": bmp(bmp_header(6, 5, 16), _NOISE[:60]),
    "bmp_565": bmp(bmp_header(6, 5, 16, 3), _NOISE[:60], _RGB565),
    "bmp_alpha": bmp(bmp_header(3, 5, 32, 3, 0xFF0000, 0xFF00, 0xFF, 0xFF000000), _NOISE[:60]),
    "bmp_top_down": bmp(bmp_header(4, -5, 24), _NOISE[:60]),
    "bmp_os2": bmp(struct.pack("<IHHHH", 12, 8, 3, 1, 4), _NOISE[:12], _NOISE[:48]),
    "bmp_runs": bmp(bmp_header(5, 2, 8, 1), b"\2\7\0\3\1\2\3\0\0\0\3\5\0\0", _NOISE),
    "bmp_runs_4_bits": bmp(bmp_header(7, 1, 4, 2), b"\3\x12\0\4\x34\x56\0\1", _NOISE[:64]),
    "pbm": saved("1", "PPM"),
    "pgm": saved("L", "PPM"),
    "ppm": saved("RGB", "PPM"),
    "pgm_of_16_levels": b"P5\n# caf\xe9\n2 1\n15\n\x0f\x07",
    "ppm_of_10_bits": b"P6 1 1 1023 \x03\xff\x00\x00\x01\x00",
    "pbm_as_text": b"P1\r\n# four\r\n2 2\r\n10\r\n0 1",
    "pgm_as_text": b"P2 2 1 200\n100  199\n",
    "ppm_as_text": b"P3\n1 2\n255\n1 2 3 # first\n40 50 255\n",
}
