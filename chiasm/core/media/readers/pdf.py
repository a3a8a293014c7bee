"""Renders PDFs with PDFium, as a viewer shows them."""

import contextlib
import math
import re

import pypdfium2
from PIL import Image

from chiasm.core.media.files import check_page_size
from chiasm.core.media.readers.base import PageReader, unreadable

_PROBLEMS = {
    pypdfium2.raw.FPDF_ERR_PASSWORD: "is encrypted, and needs a password. Save a copy without one.",
    pypdfium2.raw.FPDF_ERR_SECURITY: "is encrypted by an unknown scheme. Save a copy without it.",
}
_XFA = "is a dynamic XFA form, which only Adobe's viewers can show. Print it to a PDF there."
# What PDFium puts in place of a hyphen and the line break after it.
_HYPHENATION = re.compile("[\x02\ufffe]")
# A line of at least this share of the page's longest was probably broken by the margin.
_FULL_LINE = 0.7


class Reader(PageReader):
    """An open PDF. Its extents are in points, after the rotation and the crop box."""

    def __init__(self, data: bytes) -> None:
        self._data = data  # PDFium reads it in place
        # PdfDocument would blame a file without pages for the last error of another.
        if not (handle := pypdfium2.raw.FPDF_LoadMemDocument64(data, len(data), None)):
            code = pypdfium2.raw.FPDF_GetLastError()
            raise unreadable(_PROBLEMS.get(code, "is a truncated or corrupt PDF."))
        self._pdf = pypdfium2.PdfDocument(handle)
        if not len(self._pdf):
            raise unreadable("is a PDF without pages.")
        # Its only page would say "Please wait...".
        if self._pdf.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
            raise unreadable(_XFA)
        self._pdf.init_forms()

    def count(self) -> int:
        return len(self._pdf)

    def extent(self, page: int) -> tuple[float, float]:
        try:
            width, height = self._pdf.get_page_size(page - 1)
        except pypdfium2.PdfiumError:
            raise unreadable("is missing or corrupt.") from None
        return width, height

    def render(self, page: int, scale: float) -> Image.Image:
        width, height = self.extent(page)
        check_page_size((math.ceil(width * scale), math.ceil(height * scale)), 72 * scale)
        with contextlib.closing(self._pdf[page - 1]) as loaded:
            picture: Image.Image = loaded.render(scale, rev_byteorder=True).to_pil()
        return picture

    def text(self, page: int, most_characters: int) -> str:
        """The start of the page's text layer, in paragraphs."""
        with contextlib.closing(self._pdf[page - 1]) as loaded:
            layer = loaded.get_textpage()
            text = layer.get_text_range(0, min(layer.count_chars(), most_characters))
        return _unwrapped([line.strip() for line in _HYPHENATION.sub("", text).splitlines()])


def _unwrapped(lines: list[str]) -> str:
    """Joins the lines of each paragraph, as models do when they read a page out."""
    longest = max(map(len, lines), default=0)
    ends = (" " if len(line) >= _FULL_LINE * longest else "\n" for line in lines)
    return "".join(line + end for line, end in zip(lines, ends, strict=True)).strip()
