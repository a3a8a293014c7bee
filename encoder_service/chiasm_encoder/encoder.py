"""Gets each wanted tile from the cache, from a call that is already encoding it, or anew."""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chiasm.core import images
from chiasm.core.errors import ChiasmError, Code, internal, invalid
from chiasm.core.generation import Image, ImageLimits
from chiasm.core.limits import MAX_TILES
from chiasm.core.media import Excerpt
from chiasm.models import TilePlan, VisionSpec
from chiasm.models.media import plan_of
from chiasm.models.tiling import MAX_RESIZED_PIXELS, SEPARATORS
from chiasm.planning.encoder_memory import CHUNK_ROWS
from chiasm_encoder.batcher import Batcher, EncodeTask
from chiasm_encoder.cache import ENTRY_BYTES, ExpiringCache, LruCache
from chiasm_encoder.files import FileStore, MissingFileError, StoredFile
from chiasm_encoder.preprocessor import Preprocessor, Tiles
from chiasm_encoder.runner import Rows, TileResult

log = logging.getLogger(__name__)

# How many pictures of each size may be decoded and not yet encoded. The others wait as files, which
# are far smaller than their pixels. Each size has its own limit, so that large pictures cannot keep
# small ones out, and small ones can fill a batch.
_DECODED_SMALL, _DECODED_MEDIUM, _DECODED_LARGE = 32, 8, 2
_SMALL_ROWS = 256
# The same for pages and frames, whose decoding a bad file can drag out.
_RENDERED, _RENDERED_LARGE = 16, 2
RENDER_THREADS = _RENDERED + _RENDERED_LARGE
_MAX_CALLS = 1024
_MAX_WAITING_BYTES = 2 << 30
# A larger file is hashed in a thread, so that the event loop does not wait.
_INLINE_HASH_BYTES = 1 << 20
# Long enough for an LLM service on a CPU to prefill one window of rows.
_PARTLY_READ_LIFETIME_S = 300


class _Key(NamedTuple):
    """What a tile's features depend on, and the salt that keeps callers' caches apart."""

    digest: bytes
    salt: bytes
    excerpt: Excerpt | None
    plan: TilePlan
    adapter: int
    tile: int


class _Picture(NamedTuple):
    """A picture's file, and what its header says."""

    data: bytes
    header: images.Header


class _Part(NamedTuple):
    """An excerpt, and its file if the store has it. Cached features need none."""

    file: StoredFile | None
    excerpt: Excerpt


@dataclass
class Source:
    """One call's image, and how it is to be encoded."""

    content: _Picture | _Part
    digest: bytes
    salt: bytes
    plan: TilePlan
    # The number of the tower's LoRA adapter. 0 is the base model.
    adapter: int = 0
    # When the first tile that the call waited for was preprocessed. 0 while it has waited for none.
    decoded_at: float = 0.0


@dataclass
class _Pending:
    """A tile that is being encoded, and how many calls wait for it."""

    result: "asyncio.Future[TileResult]"
    calls: int = 0
    decoded_at: float = 0.0
    partly_read: bool = False


class Encoder:
    """Serves calls for feature rows. It runs on the event loop, and decodes in threads.

    `separators` are listed by the adapter's number. The threads of `render_pool` wait for workers.
    """

    def __init__(
        self,
        spec: VisionSpec,
        separators: Sequence[Rows],
        preprocessor: Preprocessor,
        batcher: Batcher,
        cache: LruCache[Rows],
        files: FileStore,
        pool: Executor,
        render_pool: Executor,
    ) -> None:
        self.batcher = batcher
        self.cache = cache
        self.files = files
        self.tiles_asked = self.tiles_cached = self.tiles_encoded = 0
        self._spec = spec
        self._separators = separators
        self._preprocessor = preprocessor
        self._pool = pool
        self._render_pool = render_pool
        # The LLM service reads a large tile in several calls, as its buffer frees up. Such a tile
        # waits here for the next call, even if the cache has no room. Two of the largest fit.
        largest_bytes = 2 * separators[0].shape[1] * MAX_RESIZED_PIXELS // spec.square_px**2
        self._partly_read = ExpiringCache[Rows](
            2 * (largest_bytes + ENTRY_BYTES), _PARTLY_READ_LIFETIME_S
        )
        self._pending: dict[_Key, _Pending] = {}
        self._small, self._medium, self._large = map(
            asyncio.Semaphore, (_DECODED_SMALL, _DECODED_MEDIUM, _DECODED_LARGE)
        )
        self._rendered, self._rendered_large = map(asyncio.Semaphore, (_RENDERED, _RENDERED_LARGE))
        self._tasks: set[asyncio.Task[None]] = set()
        self._order = itertools.count()
        self._calls = 0
        self._waiting_bytes = 0

    @property
    def tiles_waiting(self) -> int:
        return len(self._pending)

    async def open(
        self, data: bytes, limits: ImageLimits, salt: bytes = b"", adapter: int = 0
    ) -> Source:
        self._admit(limits)

        def read() -> Source:
            header = images.read_header(data)
            plan = self._spec.tiler.plan(*header.size, limits)
            return Source(_Picture(data, header), _digest(data), _digest(salt), plan, adapter)

        return read() if len(data) < _INLINE_HASH_BYTES else await asyncio.to_thread(read)

    async def store(self, data: bytes, salt: bytes = b"") -> bytes:
        """Keeps a document or a video for `open_excerpt`. Returns its digest."""
        digest = await asyncio.to_thread(_digest, data)
        self.files.put(data, digest, _digest(salt))
        return digest

    def open_excerpt(
        self,
        digest: bytes,
        excerpt: Excerpt,
        limits: ImageLimits,
        salt: bytes = b"",
        adapter: int = 0,
    ) -> Source:
        self._admit(limits)
        plan, salt = plan_of(self._spec, Image(b"", limits, excerpt=excerpt)), _digest(salt)
        return Source(_Part(self.files.get(digest, salt), excerpt), digest, salt, plan, adapter)

    async def encode(self, source: Source, wanted: range) -> AsyncGenerator[tuple[int, Rows]]:
        """Yields (first row's number, rows) for each part of the plan, cut to `wanted`."""
        plan = source.plan
        if not 0 <= wanted.start < wanted.stop <= plan.rows:
            raise invalid(
                f"it has {plan.rows} rows, and rows {wanted.start}..{wanted.stop} are wanted."
            )
        parts = plan.parts_for(wanted)
        tiles = sorted({run.tile for _, runs in parts for run in runs} - {SEPARATORS})
        content = source.content
        excerpt = content.excerpt if isinstance(content, _Part) else None
        # The store accounts for the files of excerpts.
        held_bytes = len(content.data) if isinstance(content, _Picture) else 0
        keys = {
            t: _Key(source.digest, source.salt, excerpt, plan, source.adapter, t) for t in tiles
        }
        ready = {t: rows for t, key in keys.items() if (rows := self._find(key)) is not None}
        pending = self._join(source, [key for tile, key in keys.items() if tile not in ready])
        last_start, last_runs = parts[-1]
        if wanted.stop < last_start + sum(run.stop - run.start for run in last_runs):
            for tile in {run.tile for run in last_runs} - {SEPARATORS}:
                if tile in ready:
                    self._partly_read.put(keys[tile], ready[tile])
                else:
                    pending[keys[tile]].partly_read = True
        self.tiles_asked += len(tiles)
        self.tiles_cached += len(ready)
        ready[SEPARATORS] = self._separators[source.adapter]
        self._calls += 1
        self._waiting_bytes += held_bytes
        try:
            for first, runs in parts:
                for tile in {run.tile for run in runs} - ready.keys():
                    ready[tile] = _rows_of(await asyncio.shield(pending[keys[tile]].result))
                    source.decoded_at = source.decoded_at or pending[keys[tile]].decoded_at
                slices = [ready[run.tile][run.start : run.stop] for run in runs]
                rows = slices[0] if len(slices) == 1 else np.concatenate(slices)
                start = max(wanted.start, first)
                yield start, rows[start - first : wanted.stop - first]
        finally:
            self._calls -= 1
            self._waiting_bytes -= held_bytes
            for key, entry in pending.items():
                entry.calls -= 1
                if not entry.calls and entry.result.cancel():
                    del self._pending[key]

    async def encode_afresh(self, source: Source) -> Rows:
        """The first tile's rows, past the caches, the queue and the counters."""
        loop = asyncio.get_running_loop()
        entry = _Pending(loop.create_future())
        await loop.run_in_executor(self._pool, self._preprocess, source, {0: entry}, -1, False)
        return _rows_of(await entry.result)

    def _admit(self, limits: ImageLimits) -> None:
        if limits.max_tiles > MAX_TILES:
            raise invalid(f"max_tiles is {limits.max_tiles}; the limit is {MAX_TILES}.")
        if self._calls >= _MAX_CALLS or self._waiting_bytes > _MAX_WAITING_BYTES:
            raise ChiasmError(
                Code.OVERLOADED, f"{self._calls} images already wait for this encoder."
            )

    def _find(self, key: _Key) -> Rows | None:
        rows = self.cache.get(key)
        return self._partly_read.get(key) if rows is None else rows

    def _join(self, source: Source, keys: list[_Key]) -> dict[_Key, _Pending]:
        """Counts a call as waiting for these tiles, and starts those that no call has started."""
        loop = asyncio.get_running_loop()
        new = {key: _Pending(loop.create_future()) for key in keys if key not in self._pending}
        if new and isinstance(source.content, _Part) and source.content.file is None:
            raise MissingFileError
        for key, entry in new.items():
            entry.result.add_done_callback(functools.partial(self._finish, key))
        if new:
            self._pending |= new
            task = loop.create_task(self._compute(source, new))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        for key in keys:
            self._pending[key].calls += 1
        return {key: self._pending[key] for key in keys}

    def _finish(self, key: _Key, future: "asyncio.Future[TileResult]") -> None:
        if not future.cancelled():
            entry, result = self._pending.pop(key), future.result()
            if isinstance(result, ChiasmError):
                # Other errors come before the tower.
                self.tiles_encoded += result.code == Code.NUMERIC_FAULT
            else:
                self.tiles_encoded += 1
                self.cache.put(key, result)
                if entry.partly_read:
                    self._partly_read.put(key, result)

    async def _compute(self, source: Source, entries: dict[_Key, _Pending]) -> None:
        file = source.content.file if isinstance(source.content, _Part) else None
        async with contextlib.AsyncExitStack() as until_encoded:
            async with file.rendering if file else contextlib.nullcontext():
                await until_encoded.enter_async_context(self._decoded_limit(source))
                wanted = {key.tile: e for key, e in entries.items() if not e.result.done()}
                if not wanted:
                    return
                await self._decode(source, wanted, self._render_pool if file else self._pool)
            await asyncio.wait([entry.result for entry in wanted.values()])

    async def _decode(self, source: Source, wanted: dict[int, _Pending], pool: Executor) -> None:
        """A failure becomes the result of every tile."""
        idle = len(self._pending) == len(wanted)
        try:
            await asyncio.get_running_loop().run_in_executor(
                pool, self._preprocess, source, wanted, next(self._order), idle
            )
        except Exception as error:
            if not isinstance(error, ChiasmError):
                log.exception("preprocessing an image failed")
                self.batcher.check_device()
            for result in (entry.result for entry in wanted.values() if not entry.result.done()):
                result.set_result(error if isinstance(error, ChiasmError) else internal(error))

    def _decoded_limit(self, source: Source) -> asyncio.Semaphore:
        is_large = source.plan.rows_per_tile > CHUNK_ROWS
        if isinstance(source.content, _Part):
            return self._rendered_large if is_large else self._rendered
        if is_large:
            return self._large
        return self._small if source.plan.rows <= _SMALL_ROWS else self._medium

    def _preprocess(
        self, source: Source, entries: dict[int, _Pending], order: int, early: bool
    ) -> None:
        """Runs in a thread of a pool, and hands the tiles to the batcher as they are ready."""
        plan, content, wanted = source.plan, source.content, list(entries)
        if isinstance(content, _Picture):
            groups = self._preprocessor.tiles(*content, plan, wanted, early)
        else:
            groups = iter([self._tiles_of_part(content, plan, wanted)])
        for tiles in groups:
            tasks = []
            for tile, pixels in tiles.items():
                entries[tile].decoded_at = time.monotonic()
                tasks.append(
                    EncodeTask(
                        pixels, plan.rows_per_tile, entries[tile].result, order, source.adapter
                    )
                )
            self.batcher.submit(tasks)

    def _tiles_of_part(self, part: _Part, plan: TilePlan, wanted: list[int]) -> Tiles:
        assert part.file is not None
        if part.excerpt.page:
            return self._preprocessor.tiles_of_page(part.file.page(part.excerpt), plan, wanted)
        return {0: self._preprocessor.tile_of_frames(part.file.frames(part.excerpt), plan)}


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _rows_of(result: TileResult) -> Rows:
    if isinstance(result, ChiasmError):
        # A copy, because several calls may raise it.
        raise ChiasmError(result.code, result.message)
    return result
