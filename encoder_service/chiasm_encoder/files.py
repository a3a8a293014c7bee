"""The documents and videos that callers have handed over, and the pixels of their excerpts."""

import asyncio

from chiasm.core.errors import invalid
from chiasm.core.media import Document, Excerpt, Video, Workers, kind_of
from chiasm.core.media.files import Pixels
from chiasm_encoder.cache import ExpiringCache

_MAX_BYTES = 1 << 30
_LIFETIME_S = 300


class MissingFileError(Exception):
    """An excerpt must be rendered, and its file is not in the store."""


class StoredFile:
    """A document or a video. Its methods block."""

    def __init__(self, workers: Workers, data: bytes, digest: bytes) -> None:
        self.nbytes = len(data)
        # Held while an excerpt is rendered. A document leaves one worker to other files. A video's
        # excerpts go one by one, in the order asked for, so that one decoder moves forward.
        self.rendering = asyncio.Semaphore(workers.count - 1 if kind_of(data) == "document" else 1)
        self._document = Document(workers, data, digest)
        self._video = Video(workers, data, digest)

    def frames(self, excerpt: Excerpt) -> list[Pixels]:
        return [self._video.frame_at(time_s) for time_s in excerpt.times_s]

    def page(self, excerpt: Excerpt) -> Pixels:
        pixels = self._document.render(excerpt.page, excerpt.dpi)
        if pixels.size != excerpt.size:
            raise invalid(f"page {excerpt.page} is {pixels.size}, and not {excerpt.size}.")
        return pixels


class FileStore:
    """Keeps each file for some minutes after its last use, apart for each cache salt."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._files = ExpiringCache[StoredFile](_MAX_BYTES, _LIFETIME_S)

    def get(self, digest: bytes, salt: bytes) -> StoredFile | None:
        if file := self._files.get((digest, salt)):
            self._files.put((digest, salt), file)
        return file

    def put(self, data: bytes, digest: bytes, salt: bytes) -> None:
        file = self._files.get((digest, salt)) or StoredFile(self.workers, data, digest)
        self._files.put((digest, salt), file)
