"""Image files, Pillow images and arrays as a person sees them: upright, opaque, 8-bit RGB."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from truestep.errors import InvalidRequestError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# Pillow opens more, but some of those run a program (EPS), or decode before their size is known (ICO).
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# JPEG's own limit. Resampling allocates by the length of a side, however few pixels there are.
MAX_SIDE = 65_535

# Pillow reads a file on first use, and a caller may hand one image to several threads.
_loading = threading.Lock()


def decode(data: bytes, max_pixels: int) -> Picture:
    """The picture in a file; the first frame, if it has several."""
    from PIL import Image

    with _refusing_failures(max_pixels):
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        _check_size(picture.width, picture.height, max_pixels)
        if picture.format == "PNG" and "transparency" in picture.info:
            picture.info["transparency"] = _at_eight_bits(picture.info["transparency"], picture.tile[0].args)
        picture.load()
        return _as_seen(picture)


def convert(source: object, max_pixels: int) -> Picture:
    """The picture in a Pillow image or an array, which is left as it is."""
    from PIL import Image

    with _refusing_failures(max_pixels):
        if isinstance(source, np.ndarray):
            return _as_seen(_from_array(source, max_pixels))
        if not isinstance(source, Image.Image):
            raise InvalidRequestError(
                f"an image must be a file's bytes, a Pillow image or an array, not {type(source).__name__}"
            )
        if source.format in ("EPS", "WMF"):
            raise InvalidRequestError(f"{source.format} is not a raster format: render the image first")
        _check_size(source.width, source.height, max_pixels)
        with _loading:
            source.load()
            return _as_seen(source)


def to_file(picture: Picture) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()


def starts_like_image(data: bytes) -> bool:
    from PIL import Image

    Image.init()
    tests = (Image.OPEN[name][1] for name in FORMATS if name in Image.OPEN)
    return any(test(data) for test in tests if test)


@contextmanager
def _refusing_failures(max_pixels: int) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"the image is damaged, or in none of the supported formats: {', '.join(FORMATS)}"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidRequestError(
            f"the image has more pixels than Pillow will open (--max-image-pixels is {max_pixels})"
        ) from None
    except Exception as error:  # Pillow's parsers raise many kinds of error on damaged files.
        raise InvalidRequestError(f"the image cannot be decoded: {error!s:.200}") from error


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequestError(
            f"the image has {width * height} pixels ({width}×{height}), "
            f"but --max-image-pixels is {max_pixels}"
        )
    if min(width, height) < 1 or max(width, height) > MAX_SIDE:
        raise InvalidRequestError(f"the image is {width}×{height}: each side must be 1 to {MAX_SIDE} pixels")


def _at_eight_bits(transparent: Any, stored_as: object) -> Any:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    if stored_as == "RGB;16B":
        return tuple(channel >> 8 for channel in transparent)
    levels = {"L;2": 3, "L;4": 15}.get(str(stored_as))
    return transparent * 255 // levels if levels and transparent <= levels else transparent


def _as_seen(picture: Picture) -> Picture:
    from PIL import Image

    orientation = _orientation(picture)
    if picture.mode[0] in "IF":
        picture = _from_deep_gray(picture)
    elif picture.mode == "La":
        picture = picture.convert("LA")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info = {}
    turns = {
        2: Image.Transpose.FLIP_LEFT_RIGHT,
        3: Image.Transpose.ROTATE_180,
        4: Image.Transpose.FLIP_TOP_BOTTOM,
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    }
    return picture.transpose(turns[orientation]) if orientation in turns else picture


def _orientation(picture: Picture) -> int:
    from PIL import ExifTags

    try:
        return int(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture with damaged metadata as it is stored.
        return 1


def _from_deep_gray(picture: Picture) -> Picture:
    """Pillow's own conversion clips at 255, which turns most 16-bit pictures white."""
    from PIL import Image

    values = np.asarray(picture)
    if picture.format == "PPM" and picture.mode == "I":  # a 16-bit file, however dark
        values = values.astype(np.uint16)
    gray = _to_bytes(values)
    if (transparent := picture.info.get("transparency")) is not None:
        gray[values == transparent] = 255
    return Image.fromarray(gray)


def _from_array(array: NDArray[Any], max_pixels: int) -> Picture:
    from PIL import Image

    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (2,), (3,), (4,)) or array.dtype.kind not in "buif":
        raise InvalidRequestError(
            "an image array must hold numbers, as [height, width] or with 1 to 4 channels, "
            f"not {array.dtype} {list(array.shape)}"
        )
    _check_size(array.shape[1], array.shape[0], max_pixels)
    return Image.fromarray(array if array.dtype == np.uint8 else _to_bytes(array))


def _to_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Only 16-bit samples say where white is. The others get the first usual range that holds them."""
    kind = values.dtype.kind
    levels: NDArray[np.floating[Any]] = values.astype(np.float64 if values.itemsize > 2 else np.float32)
    finite = np.isfinite(levels)
    black, brightest = levels.min(where=finite, initial=0), levels.max(where=finite, initial=0)
    if kind == "u" and values.itemsize == 2:
        white = 65535
    else:
        usual = (1, 255, 65535) if kind in "bf" else (255, 65535)
        # Resampling overshoots a little, which must not darken the whole picture.
        slack = 1.25 if kind == "f" else 1
        white = next((top for top in usual if brightest <= top * slack), brightest)
        if black >= white * (1 - slack):
            black = 0
        elif brightest > black:
            white = brightest
    levels -= black
    levels *= 255 / (white - black)
    np.nan_to_num(levels, copy=False).clip(0, 255, out=levels)
    return levels.round(out=levels).astype(np.uint8)
