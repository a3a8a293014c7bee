"""Reads the kinds of TIFF that Pillow misreads in silence, or names them."""

import contextlib
import io
import warnings

from PIL import Image, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import MM, OPEN_INFO, TiffImageFile

from chiasm.core.errors import ChiasmError, Code
from chiasm.core.images import levels

_WHITE_IS_ZERO = 0
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_SAMPLE_FORMATS = {
    _UNSIGNED: "unsigned integer",
    _SIGNED: "signed integer",
    _FLOAT: "floating-point",
}
# Resolutions that differ by less are rounding, and by more are a mistake.
_LEAST_STRETCH, _MOST_STRETCH = 1.01, 8
# libtiff hands over samples in this machine's byte order, which Pillow overlooks for these.
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF", "I;32B": "I;32N"}

# Pillow knows only the little-endian forms of these.
OPEN_INFO.setdefault((MM, _WHITE_IS_ZERO, (_UNSIGNED,), 1, (16,), ()), ("I;16B", "I;16B"))
OPEN_INFO.setdefault((MM, 1, (_UNSIGNED,), 1, (32,), ()), ("I", "I;32B"))


class StartingAt(io.BytesIO):
    """A TIFF whose header names another directory as its first, so that no page before is read."""

    def __init__(self, data: bytes, directory: int) -> None:
        super().__init__(data)
        size = 8 if b"+" in data[2:4] else 4
        self._header = data[:size] + directory.to_bytes(size, "big" if data[:2] == MM else "little")

    def read(self, size: int | None = -1, /) -> bytes:
        start, data = self.tell(), super().read(size)
        patch = self._header[start : start + len(data)]
        return patch + data[len(patch) :]


def shown_size(image: Image.Image) -> tuple[int, int]:
    """The size in square pixels. A fax has twice as many dots to the inch across as down."""
    assert isinstance(image, TiffImageFile)
    width, height = stored_size(image)
    with contextlib.suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        ratio = float(image.tag_v2[Tag.XResolution]) / float(image.tag_v2[Tag.YResolution])
        if _LEAST_STRETCH < ratio < _MOST_STRETCH:
            return width, round(height * ratio)
        if _LEAST_STRETCH < 1 / ratio < _MOST_STRETCH:
            return round(width / ratio), height
    return width, height


def stored_size(image: Image.Image) -> tuple[int, int]:
    assert isinstance(image, TiffImageFile)
    return image.tag_v2[Tag.ImageWidth], image.tag_v2[Tag.ImageLength]


def load(image: Image.Image) -> Image.Image:
    """The first page, upright, with 8 bits a sample."""
    assert isinstance(image, TiffImageFile)
    tags = image.tag_v2
    bits, kind = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SampleFormat, (_UNSIGNED,))[0]
    image.tile = [
        tile._replace(args=(_raw_mode(image, tile.codec_name, tile.args[0], bits), *tile.args[1:]))
        if isinstance(tile.args, tuple)
        else tile
        for tile in image.tile
    ]
    image.load()
    if image.mode.startswith("I;16"):
        grey = levels.from_unsigned(image, bits)
    elif image.mode in ("I", "F") or kind == _SIGNED:
        # Pillow stores these two kinds with the wrong signedness.
        stored = {(8, _SIGNED): "int8", (32, _UNSIGNED): "uint32"}.get((bits, kind))
        grey = levels.from_any_range(image, stored)
    else:
        return image
    inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return ImageOps.invert(grey) if inverted else grey


def _raw_mode(image: TiffImageFile, decoder: str, proposed: str, bits: int) -> str:
    """How one strip's bytes are to be unpacked. `proposed` is Pillow's answer."""
    tags = image.tag_v2
    if decoder == "libtiff":
        return _NATIVE_ORDER.get(proposed, proposed)
    if tags.get(Tag.PlanarConfiguration, 1) == 1:
        return proposed
    # For uncompressed planes Pillow gives only the band's letter, which stands for plain bytes.
    if tags.get(Tag.SamplesPerPixel, 1) == 1:
        photometric, fill = tags.get(Tag.PhotometricInterpretation, 0), tags.get(Tag.FillOrder, 1)
        kind = tags.get(Tag.SampleFormat, (_UNSIGNED,))
        return OPEN_INFO[tags.prefix, photometric, kind, fill, (bits,), ()][1]
    if bits == 8:
        return proposed
    if image.mode in ("RGB", "RGBA") and proposed in "RGBA":
        return f"{proposed};16{'B' if tags.prefix == MM else 'L'}"
    raise ChiasmError(
        Code.INVALID_IMAGE,
        f"it is a TIFF with separate, uncompressed {bits}-bit {image.mode} planes, which cannot be "
        "read. Save it with 8 bits, or with compression.",
    )


def describe_samples(data: bytes) -> str | None:
    """What a pixel consists of, if this is a TIFF whose first directory is whole."""
    with warnings.catch_warnings(action="error"), contextlib.suppress(Exception):
        big = b"+" in data[2:4]
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if big else 8])
        file = io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        kind = _SAMPLE_FORMATS.get(tags.get(Tag.SampleFormat, (_UNSIGNED,))[0], "complex")
        count, bits = int(tags.get(Tag.SamplesPerPixel, 1)), int(tags[Tag.BitsPerSample][0])
        compression = int(tags.get(Tag.Compression, 1))
        known = compression in TiffImagePlugin.COMPRESSION_INFO
        samples = f"{count} {bits}-bit {kind} sample{'s' * (count != 1)} a pixel"
        return samples if known else f"compression {compression}"
    return None
