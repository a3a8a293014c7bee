"""Tells pictures, documents and videos apart by their first bytes."""

import contextlib
import re
import struct
from typing import Literal

Kind = Literal["picture", "document", "video"]

DOCUMENT_SUFFIXES = frozenset({".pdf", ".tif", ".tiff"})
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".webm", ".mkv"})

_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF|GIF8|BM|II[*+]\0|MM\0[*+]|PK\x03\x04")
# Viewers allow other bytes before a PDF's header.
_PDF = re.compile(rb".{0,1024}?%PDF-", re.DOTALL)
# HEIC and AVIF pictures, camera raw files and sound share MP4's container.
_NOT_VIDEO_BRANDS = re.compile(rb"hei[cxms]|hev[cxms]|mif[12]|msf1|avi[fs]|crx |M4A ")
_QUICKTIME_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
# By a TIFF's version: where its first offset lies, and the formats of an offset and of a
# directory's count, and the bytes of a directory's entry.
_TIFF_LAYOUTS = {42: (4, "I", "H", 12), 43: (8, "Q", "Q", 20)}


def kind_of(data: bytes) -> Kind:
    """Whatever is not a document or a video counts as a picture, and so does an animated GIF."""
    if video_container(data) not in (None, "gif"):
        return "video"
    return "document" if is_pdf(data) or _has_second_directory(data) else "picture"


def is_pdf(data: bytes) -> bool:
    return not _PICTURE.match(data) and bool(_PDF.match(data))


def video_container(data: bytes) -> str | None:
    """FFmpeg's name for the file's demuxer, if it is one of the three that may be used."""
    if data.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    if data.startswith(b"GIF8"):
        return "gif"
    if data[4:8] not in _QUICKTIME_BOXES:
        return None
    brands = data[8 : min(int.from_bytes(data[:4]), 256)] if data[4:8] == b"ftyp" else b""
    return None if _NOT_VIDEO_BRANDS.search(brands) else "mov"


def _has_second_directory(data: bytes) -> bool:
    """Whether it is a TIFF with more than one page, or with a thumbnail beside its page."""
    if order := {b"II": "<", b"MM": ">"}.get(data[:2]):
        with contextlib.suppress(struct.error, LookupError, OverflowError):
            at, offset, count, entry_bytes = _TIFF_LAYOUTS[data[2] + data[3]]
            (at,) = struct.unpack_from(order + offset, data, at)
            (entries,) = struct.unpack_from(order + count, data, at)
            at += struct.calcsize(order + count) + entries * entry_bytes
            return any(struct.unpack_from(order + offset, data, at))
    return False
