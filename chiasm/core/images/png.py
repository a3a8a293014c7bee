"""Separates a PNG's pixels from its metadata.

Pillow refuses a file for a large or damaged text chunk or colour profile, and finds an orientation
that follows the pixel data only by decoding it. So it is given the pixels' chunks alone.
"""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from typing import Any

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_HEAD = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# The text chunks that can hold an orientation, under the names that `Image.getexif` looks for.
_KEYWORDS = (b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
# An orientation comes early in its text, so the rest is not read.
_MAX_TEXT_BYTES = 1 << 20
# Walking this many takes a fraction of a second. Writers put at least 8 KB in a chunk of pixels.
_MAX_CHUNKS = 200_000


def separate(data: bytes, *, pixels: bool) -> tuple[bytes, dict[Any, Any]]:
    """A PNG with no metadata, and the entries of `Image.info` that may give its orientation.

    Without `pixels` the PNG ends where its pixel data begins, which saves copying it.
    """
    view, info, keywords = memoryview(data), dict[Any, Any](), set(_KEYWORDS)
    kept, keeping = [view[: len(SIGNATURE)]], True
    for kind, start, stop in _chunks(data):
        body = start + _HEAD.size
        if kind in _PIXEL_CHUNKS and keeping:
            keeping = pixels or kind != b"IDAT"
            kept.append(view[start : stop + _CHECKSUM_BYTES if keeping else body])
        elif kind == b"eXIf" and "exif" not in info:
            info["exif"] = data[body : min(stop, body + _MAX_TEXT_BYTES)]
        elif kind in _TEXT_CHUNKS:
            for keyword in [keyword for keyword in keywords if data.startswith(keyword, body)]:
                keywords.remove(keyword)
                with contextlib.suppress(zlib.error, ValueError, IndexError):
                    content = data[body + len(keyword) : min(stop, body + _MAX_TEXT_BYTES)]
                    info[keyword[:-1].decode()] = _text(kind, content)
    return b"".join(kept), info


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, where it starts, and where its content stops."""
    start = len(SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        if start + _HEAD.size > len(data):
            return
        length, kind = _HEAD.unpack_from(data, start)
        if kind == b"IEND":
            return
        stop = start + _HEAD.size + length
        yield kind, start, stop
        start = stop + _CHECKSUM_BYTES
    raise ValueError(f"it has over {_MAX_CHUNKS} chunks")


def _text(kind: bytes, content: bytes) -> str:
    """From what follows a text chunk's keyword."""
    compressed = kind == b"zTXt"
    if kind == b"iTXt":
        compressed = bool(content[0])
        _language, _translation, content = content[2:].split(b"\0", 2)
    elif compressed:
        content = content[1:]
    if compressed:
        content = zlib.decompressobj().decompress(content, _MAX_TEXT_BYTES)
    return content.decode("latin-1")
