"""Tells a JPEG that lacks only its end marker from one that lacks pixel data.

Given the marker, libjpeg fills in whatever is missing with grey and reports nothing.
"""

import io
import re

from PIL import Image

_END = b"\xff\xd9"
# A marker that begins a segment with a length: not a stuffed byte, a restart or padding.
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_FRAMES, _SCAN = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA), 0xDA
# Far more than the largest colour profile and the longest script of scans take.
_MAX_SEGMENTS = 10_000
# Compressed data that decodes to something other than grey, after any of the restart markers.
_NOISE = b"".join(b"\xa5\x3c\xd2\x69" * 16 + bytes([0xFF, 0xD0 + n % 8]) for n in range(9))


def load(image: Image.Image, data: bytes) -> Image.Image:
    """`image` has been opened from `data`. Raises `OSError` if pixel data is missing."""
    try:
        image.load()
    except OSError:
        data = data.removesuffix(b"\xff")
        # A download that stopped leaves zeros in a file that was made at full size.
        if data.endswith(bytes(64)) or not _has_every_scan(data):
            raise
        # Nothing is missing if the pixels do not depend on what follows the data.
        image, other = (Image.open(io.BytesIO(data + tail + _END)) for tail in (b"", _NOISE))
        if image.tobytes() != other.tobytes():
            raise
    return image


def _has_every_scan(data: bytes) -> bool:
    """Whether the scans that begin in the file give every coefficient its last bit."""
    missing, position = {(-1, -1)}, 0
    for _ in range(_MAX_SEGMENTS):
        if not (marker := _SEGMENT.search(data, position)):
            return not missing
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if position > len(data):
            return False
        kind, body = marker[0][1], data[marker.end() + 2 : position]
        if kind in _FRAMES:
            missing = {(component, index) for component in body[6::3] for index in range(64)}
        elif kind == _SCAN and not body[-1] & 0x0F:
            indices = range(body[-3], body[-2] + 1)
            missing -= {(component, index) for component in body[1:-3:2] for index in indices}
    return False
