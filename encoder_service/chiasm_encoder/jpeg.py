"""Decodes the commonest file, an upright colour JPEG, with no copy on the way, or only its top."""

import numpy as np
import numpy.typing as npt
from PIL import Image

from chiasm import images

# [height, width, 4]: red, green, blue, and a byte of padding.
Pixels = npt.NDArray[np.uint8]

_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_SCAN = 0xDA
# A row's colour is interpolated from the rows around it.
_CHROMA_ROWS = 4


def decode(data: bytes) -> Pixels | None:
    """The same levels as `images.decode`. None leaves any other file, or a broken one, to that."""
    size = images.plain_jpeg_size(data)
    return size and _decode(data, *size)


def decode_top(data: bytes, rows: int) -> Pixels | None:
    """The first rows of `decode`, in their share of its time. None if the file has no such top."""
    size, at = images.plain_jpeg_size(data), _height_offset(data)
    if size is None or at is None or rows + _CHROMA_ROWS >= size[1]:
        return None
    # Told of a lower picture, the decoder passes over the rest of the scan.
    height = rows + _CHROMA_ROWS
    pixels = _decode(data[:at] + height.to_bytes(2) + data[at + 2 :], size[0], height)
    return None if pixels is None else pixels[:rows]


def _decode(data: bytes, width: int, height: int) -> Pixels | None:
    pixels = np.empty((height, width, 4), np.uint8)
    pixels[-1, -1, 3] = 0
    picture = Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1)
    try:
        picture.frombytes(data, "jpeg", "RGB", "")
    except ValueError:
        return None
    # Pillow does not promise to write into the buffer itself. The last byte shows that it did.
    return pixels if pixels[-1, -1, 3] == 255 else None


def _height_offset(data: bytes) -> int | None:
    """Where the header states the height, in a file that stores its rows from top to bottom."""
    at = 2
    while at + 7 < len(data) and data[at] == 0xFF and 0xC0 <= data[at + 1] < 0xFF:
        if data[at + 1] in _SEQUENTIAL_FRAMES:
            return at + 5
        if 0xD0 <= data[at + 1] <= _SCAN:
            break
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
