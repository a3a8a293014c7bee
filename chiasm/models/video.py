"""How a model family samples a video's frames, and where their feature rows go in the prompt."""

from typing import NamedTuple, Protocol

from chiasm.core.generation import ImageLimits
from chiasm.core.media import VideoInfo


class VideoPlan(NamedTuple):
    """A video as the model sees it: a sequence of temporal patches, each of one or more frames."""

    # The (width, height) to which frames are resized.
    size: tuple[int, int]
    # Each patch's frames, numbered as if the video had its average rate throughout.
    patches: list[tuple[int, ...]]
    # The video's text in the prompt, with one placeholder for each patch.
    text: str
    # Text that the chat template writes before and after a picture, and that a video goes without.
    absorbs: tuple[str, str] = ("", "")
    # Each patch's offset in time, if together they form one M-RoPE grid.
    time_positions: list[int] | None = None


class FrameSampler(Protocol):
    """A model family's rule for planning videos."""

    def plan(
        self, video: VideoInfo, limits: ImageLimits, fps: float | None, max_frames: int | None
    ) -> VideoPlan:
        """None stands for the checkpoint's default."""
        ...
