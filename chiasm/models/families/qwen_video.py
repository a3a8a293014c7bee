"""How the Qwen models read videos. The arithmetic is that of their processors in transformers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from chiasm.core.generation import ImageLimits
from chiasm.core.media import VideoInfo
from chiasm.models.config import Config
from chiasm.models.video import VideoPlan

PLACEHOLDER = "<|image_pad|>"
_START, _END = "<|vision_start|>", "<|vision_end|>"


def smart_resize(
    size: tuple[int, int], square_px: int, least: int, most: int, frames: int = 1
) -> tuple[int, int]:
    """The nearest size in whole squares at which all frames have `least` to `most` pixels.

    The order of the divisions is the processors', and decides how ties round.
    """
    squares = [round(length / square_px) for length in size]
    pixels, rounded = frames * math.prod(size), frames * math.prod(squares) * square_px**2
    if rounded > most:
        shrink = math.sqrt(pixels / most)
        squares = [max(1, math.floor(length / shrink / square_px)) for length in size]
    elif rounded < least:
        grow = math.sqrt(least / pixels)
        squares = [math.ceil(length * grow / square_px) for length in size]
    return squares[0] * square_px, squares[1] * square_px


def pixel_limits(processor: Config, least: int, most: int) -> tuple[int, int]:
    """The least and the most pixels, given defaults. `size` names these areas as edges."""
    size = processor.get("size") or {}
    least = (
        processor.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or least
    )
    most = processor.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or most
    return int(least), int(most)


@dataclass(frozen=True)
class _Sampler:
    """The settings of a video processor."""

    # What the processor's class fills in: its pixel limits, and `max_video_tokens`.
    defaults: ClassVar[tuple[int, int, int]]

    square_px: int
    patch_frames: int
    min_pixels: int
    max_pixels: int
    fps: float
    min_frames: int
    max_frames: int
    # If set, the pixels are further capped by this many tokens.
    max_tokens: int | None

    @classmethod
    def settings(cls, processor: Config, square_px: int, patch_frames: int) -> Config:
        """These fields, from a checkpoint's video processor."""
        least, most = pixel_limits(processor, *cls.defaults[:2])
        tokens = processor.get("max_video_tokens") or cls.defaults[2]
        return {
            "square_px": square_px,
            "patch_frames": patch_frames,
            "min_pixels": least,
            "max_pixels": most,
            "fps": processor.get("fps") or 2,
            "min_frames": processor.get("min_frames") or 4,
            "max_frames": processor.get("max_frames") or 768,
            "max_tokens": tokens if processor.get("cap_pixels_per_frame") else None,
        }

    def _count(self, video: VideoInfo, fps: float | None, max_frames: int | None) -> int:
        wanted = int(video.frames / video.fps * (fps or self.fps))
        return min(max(wanted, self.min_frames), max_frames or self.max_frames, video.frames)

    def _patches(self, frames: Sequence[int]) -> list[tuple[int, ...]]:
        """The last frame is repeated to fill the last patch."""
        step = self.patch_frames
        padded = [*frames, *[frames[-1]] * (-len(frames) % step)]
        return [tuple(padded[start : start + step]) for start in range(0, len(padded), step)]


@dataclass(frozen=True)
class Qwen2Sampler(_Sampler):
    """A `FrameSampler` for Qwen2-VL and Qwen2.5-VL: one grid, and pixel limits for each frame."""

    defaults = (128 * 28 * 28, 768 * 28 * 28, 128_000)

    # Qwen2.5-VL's time positions for each second. None: Qwen2-VL counts patches.
    positions_per_s: float | None

    def plan(
        self, video: VideoInfo, limits: ImageLimits, fps: float | None, max_frames: int | None
    ) -> VideoPlan:
        count = self._count(video, fps, max_frames)
        count = count // self.patch_frames * self.patch_frames or count
        frames = np.float32(np.arange(count) * (video.frames / count))
        patches = self._patches(np.asarray(frames, int).tolist())
        least, most = limits.min_pixels or self.min_pixels, limits.max_pixels or self.max_pixels
        if self.max_tokens:
            total = int(self.max_tokens * self.square_px**2 * 0.9)
            most = max(min(most, total * self.patch_frames // count), int(least * 1.05))
        step = np.float32(1)
        if self.positions_per_s:
            patch_s = self.patch_frames / (count / video.frames * video.fps)
            step = np.float32(self.positions_per_s) * np.float32(patch_s)
        positions = np.arange(len(patches), dtype=np.float32) * step
        return VideoPlan(
            smart_resize(video.size, self.square_px, least, most),
            patches,
            PLACEHOLDER * len(patches),
            time_positions=positions.astype(int).tolist(),
        )


@dataclass(frozen=True)
class Qwen3Sampler(_Sampler):
    """A `FrameSampler` for Qwen3-VL and Qwen3.5: timestamps as text, and one budget of pixels."""

    defaults = (128 * 32 * 32, 768 * 32 * 32, 768)

    def plan(
        self, video: VideoInfo, limits: ImageLimits, fps: float | None, max_frames: int | None
    ) -> VideoPlan:
        count = self._count(video, fps, max_frames)
        frames = np.linspace(0, video.frames - 1, count).round().astype(int)
        patches = self._patches(frames.tolist())
        padded, most = len(patches) * self.patch_frames, self.max_pixels
        if self.max_tokens:
            share = min(self.max_tokens * self.square_px**2, most // count)
            most = max(share, int(self.min_pixels * 1.05)) * count
        # A request's limits are for each frame, as they are for a picture.
        most = min(most, limits.max_pixels * padded or most)
        least = min(most, limits.min_pixels * padded or self.min_pixels)
        (width, height), scale = video.size, max(1, self.square_px / min(video.size))
        size = int(width * scale), int(height * scale)
        times_s = [(patch[0] / video.fps + patch[-1] / video.fps) / 2 for patch in patches]
        return VideoPlan(
            smart_resize(size, self.square_px, least, most, padded),
            patches,
            "".join(f"<{time_s:.1f} seconds>{_START}{PLACEHOLDER}{_END}" for time_s in times_s),
            absorbs=(_START, _END),
        )
