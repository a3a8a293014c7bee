"""Finds the largest picture in a Windows icon, which Pillow would decode just to learn its size."""

import io
import struct

from PIL import IcoImagePlugin

from chiasm.core.images import png

_SIGNATURE = b"\0\0\1\0"
# The format allows 256.
_MAX_BITMAP_PX = 1024


def unwrap(data: bytes) -> bytes:
    """That picture if it is stored as a PNG, of any size. Any other file is returned as it is."""
    # An MP4 or HEIC file whose first box has 256 bytes begins like an icon.
    if not data.startswith(_SIGNATURE) or data[4:8] == b"ftyp":
        return data
    start = IcoImagePlugin.IcoFile(io.BytesIO(data)).entry[0].offset
    if data.startswith(png.SIGNATURE, start):
        return data[start:]
    # A bitmap's height counts its transparency mask too.
    width, double_height = struct.unpack_from("<ii", data, start + 4)
    if max(abs(width), abs(double_height) // 2) > _MAX_BITMAP_PX:
        raise ValueError(f"an icon's bitmap of {width}×{double_height // 2}")
    return data
