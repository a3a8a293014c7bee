"""The unit in which documents and videos are encoded and cached."""

from msgspec import Struct


class Excerpt(Struct, frozen=True):
    """A page of a document, or the frames of a video that are encoded together.

    As `Excerpt` in media.proto. It says enough for its tokens to be counted without the file.
    """

    # Width and height: a page's as it is rendered, and frames' as the model sees them.
    size: tuple[int, int]
    # Counted from 1. 0 in a video.
    page: int = 0
    dpi: int = 0
    # The frames are those on display at these times after the first frame's.
    times_s: tuple[float, ...] = ()
    # For M-RoPE, if the rows continue the grid of the span before: their offset in time.
    time_position: int | None = None
