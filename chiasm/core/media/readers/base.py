"""What the readers share."""

import io
from abc import ABC, abstractmethod

from PIL import Image

from chiasm.core.errors import ChiasmError, Code


class PageReader(ABC):
    """An open document. Pages count from 1, and `scale` is in pixels for each point."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def extent(self, page: int) -> tuple[float, float]:
        """The upright width and height, in the format's own unit."""

    @abstractmethod
    def render(self, page: int, scale: float) -> Image.Image:
        """Upright, in RGB."""

    def extents(self, pages: list[int]) -> list[tuple[float, float]]:
        found = []
        for page in pages:
            try:
                found.append(self.extent(page))
            except ChiasmError as error:
                raise unreadable(f"cannot be read at page {page}: {error}") from None
        return found

    def png(self, page: int, scale: float) -> bytes:
        file = io.BytesIO()
        self.render(page, scale).save(file, "PNG", compress_level=1)
        return file.getvalue()


def unreadable(problem: str) -> ChiasmError:
    """`problem` is a sentence without its subject, which the parent process knows."""
    return ChiasmError(Code.INVALID_IMAGE, f"it {problem}")
