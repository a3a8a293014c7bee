"""A document or a video, as its callers see it. Every method blocks, and any thread may call it.

Failures are `ChiasmError`s whose messages begin with "it", a page or a frame.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from chiasm.core.errors import ChiasmError, Code
from chiasm.core.limits import MAX_IMAGE_PIXELS
from chiasm.core.media import kinds
from chiasm.core.media.limits import DEFAULT_DPI
from chiasm.core.media.workers import File, Workers

Size = tuple[int, int]

# Up to this size, a file is no larger than one of its pages as a PNG may well be.
_SEND_WHOLE_BYTES = 1 << 20
_POINTS_PER_INCH = 72
# A page's text is only a guess at an answer, and is not worth more. Most take milliseconds.
_TEXT_CPU_S = 2


class Pixels(NamedTuple):
    """An upright picture in 8-bit RGB, line after line."""

    size: Size
    data: bytes


class VideoInfo(NamedTuple):
    """What is known of a video once its packets have been counted."""

    # Width and height after the rotation.
    size: Size
    frames: int
    # The average, if it varies.
    fps: float


class Document:
    """A PDF or a TIFF. Pages count from 1. `digest` is the file's SHA-256, if that is at hand."""

    def __init__(self, workers: Workers, data: bytes, digest: bytes | None = None) -> None:
        # A TIFF's pages are pixels already, so dpi does not apply to them.
        self.scalable = kinds.is_pdf(data)
        self._workers = workers
        self._file = File(
            "pdf" if self.scalable else "tiff", data, digest or hashlib.sha256(data).digest()
        )

    def count(self) -> int:
        return int(self._workers.run(self._file, "it", "count")[0])

    def extents(self, pages: Sequence[int]) -> list[tuple[float, float]]:
        """Each page's width and height, for `size_at`. Nothing is rendered."""
        found, _ = self._workers.run(self._file, "it", "extents", list(pages))
        return msgspec.convert(found, list[tuple[float, float]])

    def size_at(self, extent: tuple[float, float], dpi: int) -> Size:
        """The page's pixels, rounded as pypdfium2 rounds them."""
        scale = dpi / _POINTS_PER_INCH if self.scalable else 1
        return math.ceil(extent[0] * scale), math.ceil(extent[1] * scale)

    def render(self, page: int, dpi: int) -> Pixels:
        scale = dpi / _POINTS_PER_INCH
        (width, height), data = self._workers.run(self._file, f"page {page}", "render", page, scale)
        return Pixels((width, height), data)

    def text(self, page: int, most_characters: int) -> str:
        """A PDF page's text layer. Empty for a scan."""
        job = self._file, f"page {page}", "text", page, most_characters
        return str(self._workers.run(*job, cpu_s=_TEXT_CPU_S)[0])

    def page_to_send(self, page: int, dpi: int | None = None) -> tuple[bytes, str | None]:
        """A file and its `pages` setting for a request about this page alone.

        Of a large file it is the page's rendering, or each request would carry every page.
        """
        if len(self._file.data) <= _SEND_WHOLE_BYTES:
            return self._file.data, str(page)
        scale = (dpi or DEFAULT_DPI) / _POINTS_PER_INCH
        return bytes(self._workers.run(self._file, f"page {page}", "png", page, scale)[0]), None


class Video:
    """A video file. `digest` is its SHA-256, if that is at hand."""

    def __init__(self, workers: Workers, data: bytes, digest: bytes | None = None) -> None:
        self._workers = workers
        self._file = File("video", data, digest or hashlib.sha256(data).digest())

    def info(self) -> VideoInfo:
        return msgspec.convert(self._workers.run(self._file, "it", "info")[0], VideoInfo)

    def frame_at(self, time_s: float) -> Pixels:
        """The frame on display then. Ascending times are the quickest."""
        subject = f"its frame at {time_s:.2f} s"
        (width, height), data = self._workers.run(self._file, subject, "frame_at", time_s)
        return Pixels((width, height), data)


def check_page_size(size: Size, dpi: float | None) -> None:
    """`dpi` is None where it has no bearing on the size."""
    if (pixels := math.prod(size)) > MAX_IMAGE_PIXELS:
        message = f"it is {size[0]}×{size[1]}, and the limit is {MAX_IMAGE_PIXELS} pixels."
        if dpi and (fits := int(0.999 * dpi * math.sqrt(MAX_IMAGE_PIXELS / pixels))):
            message += f" Set dpi to {fits} or less."
        raise ChiasmError(Code.INVALID_IMAGE, message)
