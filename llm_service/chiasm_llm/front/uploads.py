"""Collects a request's image files as their parts arrive."""

import asyncio
from collections.abc import Sequence

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.generation import Image, ImageLimits
from chiasm.core.limits import MAX_IMAGES, MAX_REQUEST_BYTES
from chiasm.core.media.limits import MAX_EXCERPTS
from chiasm.transport import codec, excerpts
from chiasm.v1 import llm_pb2
from chiasm_llm.front.intake import CheckedImage, Intake
from chiasm_llm.front.requests import HeldFiles

# Hashing less than this takes about as long as handing it to a thread.
_INLINE_CHECK_BYTES = 1 << 20


class Upload:
    """The images of one `Submit` or `Share`. They are checked once, however many use them."""

    def __init__(self, images: Sequence[llm_pb2.Image]) -> None:
        self._declared = images
        self._parts = [[image.data] for image in images]
        sent = [len(first) for (first,) in self._parts]
        sizes = [image.size or size for image, size in zip(images, sent, strict=True)]
        self._missing_bytes = [size - first for size, first in zip(sizes, sent, strict=True)]
        self._checked: list[CheckedImage] | None = None
        self._error: ChiasmError | None = None
        self.files = HeldFiles(sum(sizes))

    def check_declared(self) -> None:
        """Raises for what is wrong even before the rest arrives."""
        self._raise_if_failed()
        if len(self._declared) > MAX_EXCERPTS:
            message = f"A request may have {MAX_EXCERPTS} pictures, pages and temporal patches."
            raise ChiasmError(Code.REQUEST_TOO_LARGE, message)
        if sum(not image.HasField("same_file_as") for image in self._declared) > MAX_IMAGES:
            raise ChiasmError(Code.REQUEST_TOO_LARGE, f"A request may have {MAX_IMAGES} images.")
        if min(self._missing_bytes, default=0) < 0:
            raise invalid("An image's data is longer than its size.")
        if (size := self.files.size_bytes) > MAX_REQUEST_BYTES:
            message = f"The images have {size} bytes; the limit is {MAX_REQUEST_BYTES}."
            raise ChiasmError(Code.REQUEST_TOO_LARGE, message)
        for index, image in enumerate(self._declared):
            if image.HasField("same_file_as") and not (
                image.same_file_as < index and image.HasField("excerpt") and not image.data
            ):
                raise invalid("same_file_as is for an excerpt without data, of an earlier image.")
            if image.features and image.features not in codec.FEATURE_TYPES:
                raise invalid("An image's features have an unknown data type.")
            if len(image.grid) not in (0, 3):
                raise invalid("An image's grid must be its time, height and width.")

    def add(self, payload: llm_pb2.Payload) -> None:
        data, index = payload.data, payload.image
        if self.is_settled():
            return
        if index >= len(self._parts) or len(data) > self._missing_bytes[index]:
            self.fail(invalid(f"A payload brings more than images[{index}] lacks."))
        elif data:
            self._parts[index].append(data)
            self._missing_bytes[index] -= len(data)

    def fail(self, error: ChiasmError) -> None:
        self._error, self._declared, self._parts = error, [], []

    def is_settled(self) -> bool:
        """Whether it is whole, or has failed."""
        return self._error is not None or not any(self._missing_bytes)

    async def checked(self, intake: Intake) -> list[CheckedImage]:
        self._raise_if_failed()
        if self._checked is None:
            images: list[Image] = []
            for image, parts in zip(self._declared, self._parts, strict=True):
                shared = image.HasField("same_file_as")
                data = images[image.same_file_as].data if shared else b"".join(parts)
                images.append(_image(image, data))
            self._parts = [[image.data] for image in images]
            try:
                if self.files.size_bytes < _INLINE_CHECK_BYTES:
                    self._checked = intake.check_images(images)
                else:
                    self._checked = await asyncio.to_thread(intake.check_images, images)
            except ChiasmError as error:
                self.fail(ChiasmError(*error.args))
                raise
        return self._checked

    def _raise_if_failed(self) -> None:
        if self._error:
            raise ChiasmError(*self._error.args)


def _image(image: llm_pb2.Image, data: bytes) -> Image:
    limits = ImageLimits(image.max_tiles, image.min_pixels, image.max_pixels)
    grid = (image.grid[0], image.grid[1], image.grid[2]) if image.grid else None
    excerpt = excerpts.of_message(image.excerpt) if image.HasField("excerpt") else None
    return Image(data, limits, codec.FEATURE_TYPES.get(image.features), grid, excerpt)
