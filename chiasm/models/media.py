"""Plans any file of a request: the images that it becomes, and their place in the prompt.

A picture is one image. A document is one for each page, and a video one for each temporal patch;
those share the file's bytes, and an `Excerpt` says which part each stands for.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from chiasm.core import images
from chiasm.core.errors import ChiasmError, context_exceeded, invalid
from chiasm.core.generation import Image, ImageLimits
from chiasm.core.limits import MAX_IMAGE_PIXELS
from chiasm.core.media import Document, Excerpt, Kind, Video, Workers, kind_of
from chiasm.core.media.files import check_page_size
from chiasm.core.media.limits import DEFAULT_DPI, MAX_DPI, MAX_FRAMES
from chiasm.core.media.pages import format_pages, parse_pages
from chiasm.models.tiling import MAX_RESIZED_PIXELS, TilePlan
from chiasm.models.vision import VisionSpec

# With these, every tiler makes one tile of a size that it has already chosen.
_AS_IT_IS = ImageLimits(max_tiles=1, min_pixels=1, max_pixels=MAX_RESIZED_PIXELS)
# Advice on what would fit allows for the markers and the timestamp of each image, for a marker
# beside each tile, and for an answer of this many tokens or an eighth of the room.
_TOKENS_BESIDE_IMAGE, _TOKENS_BESIDE_TILE, _ANSWER_TOKENS = 12, 3, 1024
# Below this, ordinary print cannot be read.
_LEAST_ADVISED_DPI = 50
_NO_VIDEO = "it is a video, and this model reads none. Send frames as pictures."


@dataclass(frozen=True)
class Selection:
    """What a request says about a file. None is the default."""

    # Whether it was sent as a video, which makes an animated GIF one.
    video: bool = False
    pages: str | None = None
    dpi: int | None = None
    fps: float | None = None
    max_frames: int | None = None


class Room(NamedTuple):
    """The tokens that are left for a file, in a context of `limit` tokens for this `reason`."""

    tokens: int
    limit: int
    reason: str


class Slot(NamedTuple):
    """What takes the place of one picture's placeholder in the chat template's text."""

    # With one placeholder for each span.
    text: str
    # Each is an index into the file's images, a first feature row and a count of rows.
    spans: list[tuple[int, int, int]]
    # The text before and after the placeholder that goes with it.
    absorbs: tuple[str, str] = ("", "")


class PlannedFile(NamedTuple):
    """A file as the prompt holds it. A document has a slot for each page; others have one."""

    kind: Kind
    images: list[Image]
    # One for each image.
    plans: list[TilePlan]
    slots: list[Slot]


def plan_of(vision: VisionSpec, image: Image) -> TilePlan:
    """Reads a picture's header, and nothing of an excerpt's file."""
    if (excerpt := image.excerpt) is None:
        return vision.tiler.plan(*images.upright_size(image.data), image.limits)
    if not 0 < math.prod(excerpt.size) <= MAX_IMAGE_PIXELS:
        raise invalid(f"its excerpt must have 1 to {MAX_IMAGE_PIXELS} pixels.")
    if excerpt.page:
        if excerpt.times_s or excerpt.time_position is not None or excerpt.dpi > MAX_DPI:
            raise invalid(f"its excerpt of a page must have no times, and at most {MAX_DPI} dpi.")
        return vision.tiler.plan(*excerpt.size, image.limits)
    if vision.frame_sampler is None:
        raise invalid(_NO_VIDEO)
    if len(excerpt.times_s) != vision.patch_frames or not all(map(math.isfinite, excerpt.times_s)):
        raise invalid(f"its excerpt must have a page, or {vision.patch_frames} finite times.")
    return vision.tiler.plan(*excerpt.size, _AS_IT_IS)


class MediaPlanner:
    """Plans files for one model. Nothing is rendered, but documents and videos go to a worker."""

    def __init__(self, vision: VisionSpec, workers: Workers) -> None:
        self._vision = vision
        self._workers = workers

    def plan(
        self, data: bytes, limits: ImageLimits, selection: Selection, room: Room | None = None
    ) -> PlannedFile:
        """Blocks. A document or a video that exceeds `room` is refused, with what would fit."""
        kind = "video" if selection.video else kind_of(data)
        if kind == "video":
            return self._video(data, limits, selection, room)
        if kind == "document":
            return self._document(data, limits, selection, room)
        if selection.pages is not None:
            parse_pages(selection.pages, 1)
        plan = plan_of(self._vision, image := Image(data, limits))
        return PlannedFile(kind, [image], [plan], [self._slot(0, plan)])

    def _slot(self, index: int, plan: TilePlan) -> Slot:
        text, lengths = self._vision.tiler.layout(plan)
        starts = accumulate(lengths, initial=0)
        return Slot(text, [(index, *span) for span in zip(starts, lengths, strict=False)])

    def _document(
        self, data: bytes, limits: ImageLimits, selection: Selection, room: Room | None
    ) -> PlannedFile:
        document = Document(self._workers, data)
        pages = parse_pages(selection.pages, document.count())
        extents = document.extents(pages)
        dpi = selection.dpi or DEFAULT_DPI

        def plans_at(dpi: int) -> list[TilePlan]:
            known: dict[tuple[float, float], TilePlan] = {}
            for page, extent in zip(pages, extents, strict=True):
                if extent not in known:
                    size = document.size_at(extent, dpi)
                    try:
                        check_page_size(size, dpi if document.scalable else None)
                        known[extent] = self._vision.tiler.plan(*size, limits)
                    except ChiasmError as error:
                        raise ChiasmError(
                            error.code, f"page {page}: {error}", error.param
                        ) from None
            return [known[extent] for extent in extents]

        plans = plans_at(dpi)
        if room and (tokens := sum(plan.rows for plan in plans)) >= room.tokens:
            advice = []
            if count := _most(range(1, len(pages)), lambda n: plans[:n], room):
                advice.append(f'pages "{format_pages(pages[:count])}"')
            lower = range(_LEAST_ADVISED_DPI, dpi if document.scalable else 0)
            if fitting := _most(lower, plans_at, room):
                advice.append(f"dpi {fitting}")
            raise _too_long(f"The document's {_counted(len(pages), 'page')}", tokens, advice, room)
        excerpts = [
            Excerpt(document.size_at(extent, dpi), page, dpi if document.scalable else 0)
            for page, extent in zip(pages, extents, strict=True)
        ]
        return PlannedFile(
            "document",
            [Image(data, limits, excerpt=excerpt) for excerpt in excerpts],
            plans,
            [self._slot(index, plan) for index, plan in enumerate(plans)],
        )

    def _video(
        self, data: bytes, limits: ImageLimits, selection: Selection, room: Room | None
    ) -> PlannedFile:
        if (sampler := self._vision.frame_sampler) is None:
            raise invalid(_NO_VIDEO)
        info = Video(self._workers, data).info()

        def plans_of(max_frames: int | None) -> list[TilePlan]:
            video = sampler.plan(info, limits, selection.fps, max_frames)
            return [self._vision.tiler.plan(*video.size, _AS_IT_IS)] * len(video.patches)

        video = sampler.plan(info, limits, selection.fps, selection.max_frames)
        plans, frames = plans_of(selection.max_frames), sum(map(len, video.patches))
        if frames > MAX_FRAMES:
            raise invalid(f"it gives {frames} frames, and the limit is {MAX_FRAMES}.", "max_frames")
        if room and (tokens := plans[0].rows * len(plans)) >= room.tokens:
            fitting = _most(range(1, frames), plans_of, room)
            advice = [f"max_frames {fitting}"] if fitting else []
            raise _too_long(f"The video's {_counted(frames, 'frame')}", tokens, advice, room)
        excerpts = [
            Excerpt(
                video.size,
                # The middle of a frame's time, which no rounding of timestamps can move it out of.
                times_s=tuple((frame + 0.5) / info.fps for frame in patch),
                time_position=video.time_positions[n] if n and video.time_positions else None,
            )
            for n, patch in enumerate(video.patches)
        ]
        spans = [(index, 0, plans[0].rows) for index in range(len(plans))]
        return PlannedFile(
            "video",
            [Image(data, excerpt=excerpt) for excerpt in excerpts],
            plans,
            [Slot(video.text, spans, video.absorbs)],
        )


def _most(values: range, plans_for: Callable[[int], Sequence[TilePlan]], room: Room) -> int | None:
    """A value of a setting at which the file fits: the largest, if tokens grow with it."""
    budget = room.tokens - min(_ANSWER_TOKENS, room.tokens // 8)

    def exceeds(value: int) -> bool:
        return budget < sum(
            plan.rows + _TOKENS_BESIDE_IMAGE + _TOKENS_BESIDE_TILE * plan.tiles
            for plan in plans_for(value)
        )

    fitting = bisect_left(values, True, key=exceeds)
    return values[fitting - 1] if fitting else None


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _too_long(what: str, tokens: int, advice: list[str], room: Room) -> ChiasmError:
    remedy = "Lower max_pixels or max_dynamic_patch."
    if advice:
        remedy = f"It would fit with {', or with '.join(advice)}."
    left = max(0, room.tokens)
    return context_exceeded(
        room.limit,
        f"{what} would take {tokens} tokens, and {left} are left. {remedy} {room.reason}",
    )
