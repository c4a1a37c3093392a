import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from truestep.errors import InvalidRequestError
from truestep.vision.pictures import FORMATS, convert, decode, to_file

LIMIT = 1_000_000
NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)


def save(picture, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, format, **options)
    return file.getvalue()


def seen(source):
    picture = (decode if isinstance(source, bytes) else convert)(source, LIMIT)
    assert picture.mode == "RGB"
    assert decode(to_file(picture), LIMIT).tobytes() == picture.tobytes()
    return np.asarray(picture)


def png(width, height, depth=8, colour=0, rows=b"", **chunks):
    """Pillow cannot write every depth, nor a header that lies."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body))
        + name.encode()
        + body
        + struct.pack(">I", zlib.crc32(name.encode() + body))
        for name, body in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items()
    )


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(orientation, format):
    arrow = np.zeros((16, 32), np.uint8)
    arrow[:8], arrow[8:, 24:] = 120, 250
    stored = [arrow, arrow[:, ::-1], arrow[::-1, ::-1], arrow[::-1]][(orientation - 1) % 4]
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {} if format == "TIFF" else {"quality": 100}
    data = save(stored.T if orientation > 4 else stored, format, exif=exif, **options)
    for source in (data, Image.open(io.BytesIO(data))):
        np.testing.assert_allclose(seen(source)[..., 0].astype(int), arrow, atol=8)


def test_damaged_exif_is_ignored():
    assert (seen(save(NOISE, exif=b"Exif\0\0MM\0")) == NOISE).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "PA", "RGBa", "La"])
def test_black_ink_on_transparency_is_on_white(mode):
    if mode == "P":
        picture = Image.frombytes("P", (32, 8), RAMP.tobytes())
        picture.putpalette(bytes(768))
        picture.info["transparency"] = RAMP.tobytes()
    else:
        picture = Image.new(mode, (32, 8))
        picture.frombytes(np.dstack([RAMP * 0] * (len(mode) - 1) + [RAMP]).tobytes())
    assert (seen(picture) == 255 - RAMP[..., None]).all()
    if mode in ("RGBA", "LA", "P"):
        assert (seen(save(picture)) == 255 - RAMP[..., None]).all()


@pytest.mark.parametrize(
    "data",
    [
        png(2, 1, 1, 0, b"\0\x80", tRNS=b"\0\1"),
        png(2, 1, 2, 0, b"\0\x40", tRNS=b"\0\1"),
        png(2, 1, 4, 0, b"\0\x30", tRNS=b"\0\3"),
        png(2, 1, 8, 0, b"\0\7\0", tRNS=b"\0\7"),
        png(2, 1, 16, 0, b"\0\7\1\0\0", tRNS=b"\7\1"),
        png(2, 1, 8, 2, b"\0\1\2\3\0\0\0", tRNS=b"\0\1\0\2\0\3"),
        png(2, 1, 16, 2, b"\0\1\2\3\4\5\6" + bytes(6), tRNS=b"\1\2\3\4\5\6"),
        save(np.array([[9, 0]], np.uint8), "GIF", transparency=9, optimize=False),
    ],
    ids=["1", "2", "4", "8", "16", "rgb", "rgb16", "gif"],
)
def test_one_transparent_colour(data):
    assert seen(data).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (RAMP.astype("<u2") * 257, "PNG"),
        (RAMP.astype("<u2") * 257, "PPM"),
        ((RAMP.astype("<u2") * 257).astype(">u2"), "TIFF"),
        (RAMP.astype(np.int32), "TIFF"),
        (RAMP.astype(np.int32) * 257, "TIFF"),
        (RAMP.astype(np.int32) * 2**23, "TIFF"),
        (RAMP.astype(np.int32) - 100, "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        (RAMP.astype(np.float32) / 255, "TIFF"),
        (RAMP.astype(np.float32) / 127.5 - 1, "TIFF"),
    ],
)
def test_deep_gray_keeps_its_shades(values, format):
    for source in (save(values, format), values):
        assert (seen(source) == RAMP[..., None]).all()


def test_values_that_are_not_finite():
    values = np.array([[np.nan, np.inf, -np.inf, 0.2]], np.float32)
    assert seen(save(values, "TIFF"))[0, :, 0].tolist() == [0, 255, 0, 51]


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "TIFF"), ("LAB", "TIFF"), ("HSV", None), ("P", "GIF")],
)
def test_other_colour_spaces(mode, format):
    picture = Image.new("RGB", (16, 16), (204, 51, 102)).convert(mode)
    pixel = seen(save(picture, format) if format else picture)[0, 0]
    np.testing.assert_allclose(pixel.astype(int), (204, 51, 102), atol=4)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_converts(mode):
    assert seen(Image.new(mode, (3, 2))).shape == (2, 3, 3)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = save(first, format, save_all=True, append_images=[second], lossless=True)
    assert (seen(data) == (255, 0, 0)).all()


def test_arrays():
    for array in (NOISE, np.moveaxis(NOISE, 2, 0), NOISE / 255, NOISE.astype(int)):
        assert (seen(array) == NOISE).all()
    assert (seen(RAMP[..., None]) == RAMP[..., None]).all()
    for source in (RAMP > 9, save(RAMP > 9)):
        assert (seen(source) == (RAMP > 9)[..., None] * 255).all()


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (b"", "none of the supported formats"),
        (b"<svg/>", "none of the supported formats"),
        (save(NOISE, "EPS"), "none of the supported formats"),
        (save(NOISE, "ICO"), "none of the supported formats"),
        (Image.open(io.BytesIO(save(NOISE, "EPS"))), "not a raster format"),
        (png(1001, 1000), r"1001000 pixels \(1001×1000\), but --max-image-pixels is 1000000"),
        (png(60_000, 60_000), "--max-image-pixels"),
        (png(1, 70_000), "each side must be 1 to 65535"),
        (Image.new("1", (1001, 1000)), "--max-image-pixels"),
        (np.zeros((1001, 1000), bool), "--max-image-pixels"),
        (np.zeros((0, 4, 3)), "each side"),
        (np.zeros(4), "an image array must"),
        (np.zeros((5, 5, 5)), "an image array must"),
        (np.zeros((5, 5), complex), "an image array must"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_refusals(source, error):
    with pytest.raises(InvalidRequestError, match=error):
        seen(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_refused_or_read(format):
    data = save(NOISE, format)
    assert seen(data).shape == NOISE.shape
    with pytest.raises(InvalidRequestError):
        seen(data[: len(data) // 2])
    rng = np.random.default_rng(1)
    for _ in range(30):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(0, 200, 2)] = rng.integers(0, 256, 2)
        with contextlib.suppress(InvalidRequestError):
            decode(damaged.tobytes(), LIMIT)
