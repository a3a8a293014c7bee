"""Reads image files. The gateway and the encoder must agree on a size, so both come here."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from chiasm.core.errors import ChiasmError, Code
from chiasm.core.limits import MAX_IMAGE_PIXELS

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Header(NamedTuple):
    # Width and height after the EXIF orientation.
    size: tuple[int, int]
    # Whether it is a JPEG that `decode` would neither turn nor convert to other colours.
    plain_jpeg: bool


def read_header(data: bytes) -> Header:
    with _opened(data) as image:
        (width, height), orientation = image.size, _orientation(image)
        plain = image.format in ("JPEG", "MPO") and image.mode == "RGB" and orientation == 1
        return Header((height, width) if orientation >= 5 else (width, height), plain)


def upright_size(data: bytes) -> tuple[int, int]:
    return read_header(data).size


def decode(data: bytes) -> Image.Image:
    """The first frame, upright, in 8-bit RGB, with transparency composited on white."""
    with _opened(data) as image:
        orientation = _orientation(image)
        image.load()
        picture = _to_rgb(image)
        return picture.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else picture


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    too_large = f"the limit is {MAX_IMAGE_PIXELS} pixels. Scale it down."
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise _invalid(f"it is {image.width}×{image.height}, and {too_large}")
        yield image
    except (ChiasmError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _invalid(f"it is too large: {too_large}") from None
    except UnidentifiedImageError:
        raise _invalid(
            f"its {len(data)} bytes are corrupt, or not one of {', '.join(FORMATS)} (HEIC)."
        ) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise _invalid(f"it is truncated or corrupt ({error}).") from None


def _invalid(message: str) -> ChiasmError:
    return ChiasmError(Code.INVALID_IMAGE, message)


def _orientation(image: Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):  # their decoders turn them
        return 1
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        # The base method, because the PNG plugin's decodes the pixels to look behind them.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if value in _UPRIGHT:
            return int(value)
    return 1  # viewers show a picture with broken EXIF as it is stored


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _from_16_bit(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_16_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns most of a picture white."""
    wide = image.convert("I")
    grey = wide.point([round(level / 257) for level in range(1 << 16)], "L")
    if (clear := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(wide.point([255 * (level != clear) for level in range(1 << 16)], "L"))
    return grey
