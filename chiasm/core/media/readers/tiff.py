"""Finds the pages of a TIFF. Each is then read as a picture is."""

import io
import warnings

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from chiasm.core import images
from chiasm.core.media.readers.base import PageReader, unreadable

# In NewSubfileType: a smaller copy of another picture, or a transparency mask.
_NOT_A_PAGE = 0b101
# In the older SubfileType.
_REDUCED = 2


class Reader(PageReader):
    """An open TIFF. Its extents are in pixels, and `scale` has no effect."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offsets = _page_offsets(data)

    def count(self) -> int:
        return len(self._offsets)

    def extent(self, page: int) -> tuple[float, float]:
        return images.read_header(self._data, self._directory(page)).size

    def render(self, page: int, scale: float) -> Image.Image:
        return images.decode(self._data, self._directory(page))

    def _directory(self, page: int) -> int:
        if not 1 <= page <= len(self._offsets) or (offset := self._offsets[page - 1]) is None:
            raise unreadable("is missing or corrupt.")
        return offset


def _page_offsets(data: bytes) -> list[int | None]:
    """Where each page's directory lies. A broken one is None: the pages before it still open."""
    tags = ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
    file, first = io.BytesIO(data), tags.next
    seen: set[int] = set()
    pages: list[int | None] = []
    while (offset := tags.next) and offset not in seen:
        seen.add(offset)
        try:
            with warnings.catch_warnings(action="error"):  # Pillow only warns of a cut directory
                file.seek(offset)
                tags.load(file)
            is_copy = tags.get(Tag.NewSubfileType, 0) & _NOT_A_PAGE
        except Exception:
            return [*pages, None]
        if not (is_copy or tags.get(Tag.SubfileType) == _REDUCED):
            pages.append(offset)
    return pages or [first]
