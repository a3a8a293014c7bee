"""Finds out which images a request's files become, without decoding any of them."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.generation import ImageLimits
from chiasm.core.limits import MAX_IMAGES
from chiasm.core.media import Kind, Workers, kind_of
from chiasm.models.media import MediaPlanner, PlannedFile, Room, Selection
from chiasm.models.vision import VisionSpec
from chiasm_gateway.media.parts import Label, MediaPart
from chiasm_gateway.media.sizing import SizeSetting, first_value, resolve


class FileSettings(NamedTuple):
    """All that a request says about one of its files."""

    label: Label
    limits: ImageLimits
    selection: Selection
    # The fields that the file's own part sets, by their names, with their paths in the request.
    fields: dict[str, str]

    @classmethod
    def of(
        cls, part: MediaPart, number: int, shared: Sequence[SizeSetting], applicable: frozenset[str]
    ) -> "FileSettings":
        """`shared` has the settings of the request and the server, which the part's outrank."""
        own = part.selection
        selection = replace(
            own,
            fps=own.fps or first_value(shared, "fps"),
            max_frames=own.max_frames or first_value(shared, "max_frames"),
        )
        names = ("pages", "dpi", "fps", "max_frames")
        fields = {name: part.path + name for name in names if getattr(own, name) is not None}
        limits = resolve([*part.sizing, *shared], applicable)
        return cls(part.label(number), limits, selection, fields)

    def kind(self, data: bytes) -> Kind:
        return "video" if self.selection.video else kind_of(data)

    def unused_fields(self, planned: PlannedFile) -> Iterator[str]:
        excerpt = planned.images[0].excerpt
        used = {"fps", "max_frames"} if planned.kind == "video" else {"pages"}
        used |= {"dpi"} if excerpt and excerpt.dpi else set()
        return (path for name, path in self.fields.items() if name not in used)


class FileLimits(NamedTuple):
    """The most files in one request. A document counts as one image."""

    images: int
    videos: int

    def check(self, is_video: Sequence[bool]) -> None:
        videos = sum(is_video)
        for count, what, limit in [
            (len(is_video) - videos, "images", self.images),
            (videos, "videos", self.videos),
            (len(is_video), "files", MAX_IMAGES),
        ]:
            if count > limit:
                message = f"The request has {count} {what}; the limit is {limit}."
                raise ChiasmError(Code.REQUEST_TOO_LARGE, message, "messages")


class FilePlanner:
    """Plans files, and names the file in each error."""

    def __init__(self, vision: VisionSpec | None, workers: Workers) -> None:
        self._planner = MediaPlanner(vision, workers) if vision else None
        # A hostile file keeps its worker for seconds, and must not keep a tokenizing thread too.
        self._threads = ThreadPoolExecutor(workers.count, "planning")

    def plan(self, data: bytes, file: FileSettings, room: Room | None = None) -> PlannedFile:
        """Quick for a picture. For a document or a video, it waits for a worker process."""
        if self._planner is None:
            raise invalid("This model reads text only, and the request has an image.", "messages")
        try:
            return self._planner.plan(data, file.limits, file.selection, room)
        except ChiasmError as error:
            param = file.fields.get(error.param or "", error.param)
            raise ChiasmError(error.code, error.message, param).about(file.label.name) from None

    async def plan_apart(self, data: bytes, file: FileSettings, room: Room | None) -> PlannedFile:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self.plan, data, file, room)


def rows_of(planned: PlannedFile) -> int:
    return sum(plan.rows for plan in planned.plans)
