"""Reads image files. The gateway plans from a header and the encoder decodes, so they must agree.

Both go through `_opened`, which alone decides a picture's size and orientation. Pillow decodes;
the modules beside this one correct it where it would misread or refuse a good file.
"""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from chiasm.core.errors import ChiasmError, Code, is_bug
from chiasm.core.images import ico, jpeg, levels, other_files, png, tiff
from chiasm.core.limits import MAX_IMAGE_PIXELS

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "ICO")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

# By EXIF orientation. From 5 on, width and height swap.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG = ("JPEG", "MPO")


class Header(NamedTuple):
    """What is known of a picture before it is decoded."""

    # Width and height after the EXIF orientation.
    size: tuple[int, int]
    # Whether it is a JPEG that `decode` would neither rotate nor convert to other colours.
    plain_jpeg: bool


class _Opened(NamedTuple):
    """A file whose pixels are not loaded yet."""

    image: Image.Image
    upright_size: tuple[int, int]
    # The EXIF orientation that is left to apply after loading.
    orientation: int


def read_header(data: bytes, directory: int | None = None) -> Header:
    """`directory` is the offset of a TIFF's page, if another than the first is wanted."""
    with _opened(data, directory, pixels=False) as (image, size, orientation):
        return Header(size, image.format in _JPEG and image.mode == "RGB" and orientation == 1)


def upright_size(data: bytes) -> tuple[int, int]:
    return read_header(data).size


def decode(data: bytes, directory: int | None = None) -> Image.Image:
    """The first frame, upright, in 8-bit RGB, with transparency composited on white."""
    with _opened(data, directory, pixels=True) as (image, size, orientation):
        stretched = image.format == "TIFF" and tiff.shown_size(image) != tiff.stored_size(image)
        if image.format in _JPEG:
            image = jpeg.load(image, data)
        elif image.format == "TIFF":
            image = tiff.load(image)
        image.load()
        picture = levels.to_rgb(image)
        if orientation in _UPRIGHT:
            picture = picture.transpose(_UPRIGHT[orientation])
        if stretched:
            picture = picture.resize(size, Image.Resampling.BICUBIC)
        if picture.size != size:
            raise ValueError(f"its header says {size}, and its pixels are {picture.size}")
        return picture


@contextlib.contextmanager
def _opened(data: bytes, directory: int | None, *, pixels: bool) -> Iterator[_Opened]:
    """Turns every failure, the body's too, into an error that says what is wrong with the file."""
    too_large = f"the limit is {MAX_IMAGE_PIXELS} pixels. Scale it down."
    try:
        opened = _open(data, directory, pixels)
        width, height = opened.upright_size
        if width * height > MAX_IMAGE_PIXELS:
            raise _invalid(f"it is {width}×{height}, and {too_large}")
        yield opened
    except (ChiasmError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _invalid(f"it is too large: {too_large}") from None
    except UnidentifiedImageError:
        raise _invalid(_why_unreadable(data)) from None
    except Exception as error:  # Pillow's decoders raise many types
        if is_bug(error):
            raise
        raise _invalid(f"it is truncated or corrupt ({error}).") from None


def _open(data: bytes, directory: int | None, pixels: bool) -> _Opened:
    data = ico.unwrap(data)
    metadata: dict[Any, Any] = {}
    if data.startswith(png.SIGNATURE):
        data, metadata = png.separate(data, pixels=pixels)
    file = io.BytesIO(data) if directory is None else tiff.StartingAt(data, directory)
    image = Image.open(file, formats=FORMATS)
    image.info.update(metadata)
    (width, height), orientation = image.size, _orientation(image)
    if image.format == "TIFF":
        # Pillow rotates a TIFF as it loads, but its `size` misses an orientation given in XMP.
        width, height = tiff.shown_size(image)
    size = (height, width) if orientation >= 5 else (width, height)
    return _Opened(image, size, 1 if image.format == "TIFF" else orientation)


def _orientation(image: Image.Image) -> int:
    if image.format == "HEIF":  # libheif applies the container's rotation, and EXIF only repeats it
        return 1
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        # The base method, because the PNG plugin's decodes the pixels to look behind them.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if value in _UPRIGHT:
            return int(value)
    return 1  # viewers show a picture with broken EXIF as it is stored


def _why_unreadable(data: bytes) -> str:
    formats = "JPEG, PNG, WEBP, GIF, BMP, TIFF, AVIF, HEIF (HEIC), JPEG 2000 or ICO"
    if samples := tiff.describe_samples(data):
        return f"it is a TIFF with {samples}, which cannot be read. Save it with 8 or 16 bits."
    if kind := other_files.identify(data):
        return f"it is {kind}. Send a picture in {formats}."
    return f"its {len(data)} bytes are corrupt, or not one of {formats}."


def _invalid(message: str) -> ChiasmError:
    return ChiasmError(Code.INVALID_IMAGE, message)
