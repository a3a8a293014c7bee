"""A file in a message, and the settings that every protocol takes beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import Field

from chiasm.core.media.limits import DEFAULT_DPI, MAX_DPI
from chiasm.models.media import Selection
from chiasm_gateway.media.sizing import Fps, ImageSize, MaxFrames, SizeSetting

# What the client sent a file as. Its content decides what it is, except that a GIF may be either.
SentAs = Literal["Image", "File", "Video"]
_MAX_FILENAME_CHARACTERS = 100


@dataclass(frozen=True)
class MediaPart:
    """A picture, a document or a video in a message."""

    # The file, or a URL or path that leads to it.
    source: str | bytes
    # In order of precedence.
    sizing: Sequence[SizeSetting] = ()
    selection: Selection = field(default_factory=Selection)
    sent_as: SentAs = "Image"
    filename: str = ""
    # Where its settings are in the request, to report those that do not apply to it.
    path: str = ""

    def label(self, number: int) -> "Label":
        name = f"{self.sent_as} {number}"
        return Label(number, f"{name} ({self.filename!r})" if self.filename else name)


class Label(NamedTuple):
    """How replies refer to a file. All of a request's files are counted together, from 1."""

    number: int
    name: str


class FileOptions(ImageSize):
    """The settings of one file."""

    pages: str | None = Field(
        default=None, max_length=16384, description="Of a document, as in 1-3,7. Default: all."
    )
    dpi: int | None = Field(
        default=None, ge=1, le=MAX_DPI, description=f"For a PDF's pages. Default: {DEFAULT_DPI}."
    )
    fps: Fps | None = Field(default=None, description="Frames sampled in each second of a video.")
    max_frames: MaxFrames | None = Field(default=None, description="The most frames of a video.")

    def media(
        self,
        source: str | bytes,
        sent_as: SentAs,
        path: str,
        *,
        filename: str = "",
        fallback: Sequence[SizeSetting] = (),
    ) -> MediaPart:
        """`fallback` has the size settings that these outrank."""
        selection = Selection(sent_as == "Video", self.pages, self.dpi, self.fps, self.max_frames)
        sizing, filename = [*self.sizing(path), *fallback], filename[-_MAX_FILENAME_CHARACTERS:]
        return MediaPart(source, sizing, selection, sent_as, filename, path)
