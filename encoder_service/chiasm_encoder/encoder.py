"""Gets each wanted tile from the cache, from a call that is already encoding it, or anew."""

import asyncio
import functools
import hashlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chiasm.core import images
from chiasm.core.errors import ChiasmError, Code, internal, invalid
from chiasm.core.generation import ImageLimits
from chiasm.core.limits import MAX_TILES
from chiasm.models import TilePlan, VisionSpec
from chiasm.models.tiling import MAX_RESIZED_PIXELS, SEPARATORS
from chiasm.planning.encoder_memory import CHUNK_ROWS
from chiasm_encoder.batcher import Batcher, EncodeTask
from chiasm_encoder.cache import ENTRY_BYTES, ExpiringCache, FeatureCache
from chiasm_encoder.preprocessor import Preprocessor
from chiasm_encoder.runner import Rows, TileResult

log = logging.getLogger(__name__)

# How many pictures of each size may be decoded and not yet encoded. The others wait as files, which
# are far smaller than their pixels. Each size has its own limit, so that large pictures cannot keep
# small ones out, and small ones can fill a batch.
_DECODED_SMALL, _DECODED_MEDIUM, _DECODED_LARGE = 32, 8, 2
_SMALL_ROWS = 256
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
    plan: TilePlan
    tile: int


@dataclass
class Source:
    """One call's picture: the file, and what its header implies."""

    data: bytes
    digest: bytes
    salt: bytes
    header: images.Header
    plan: TilePlan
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
    """Serves calls for feature rows. It runs on the event loop, and decodes in `pool`."""

    def __init__(
        self,
        spec: VisionSpec,
        separators: Rows,
        preprocessor: Preprocessor,
        batcher: Batcher,
        cache: FeatureCache,
        pool: Executor,
    ) -> None:
        self.batcher = batcher
        self.cache = cache
        self.tiles_asked = self.tiles_cached = self.tiles_encoded = 0
        self._tiler = spec.tiler
        self._separators = separators
        self._preprocessor = preprocessor
        self._pool = pool
        # The LLM service reads a large tile in several calls, as its buffer frees up. Such a tile
        # waits here for the next call, even if the cache has no room. Two of the largest fit.
        largest_bytes = 2 * separators.shape[1] * MAX_RESIZED_PIXELS // spec.square_px**2
        self._partly_read = ExpiringCache(
            2 * (largest_bytes + ENTRY_BYTES), _PARTLY_READ_LIFETIME_S
        )
        self._pending: dict[_Key, _Pending] = {}
        self._small, self._medium, self._large = map(
            asyncio.Semaphore, (_DECODED_SMALL, _DECODED_MEDIUM, _DECODED_LARGE)
        )
        self._tasks: set[asyncio.Task[None]] = set()
        self._order = itertools.count()
        self._calls = 0
        self._waiting_bytes = 0

    @property
    def tiles_waiting(self) -> int:
        return len(self._pending)

    async def open(self, data: bytes, limits: ImageLimits, salt: bytes = b"") -> Source:
        if limits.max_tiles > MAX_TILES:
            raise invalid(f"max_tiles is {limits.max_tiles}; the limit is {MAX_TILES}.")
        if self._calls >= _MAX_CALLS or self._waiting_bytes > _MAX_WAITING_BYTES:
            raise ChiasmError(
                Code.OVERLOADED, f"{self._calls} images already wait for this encoder."
            )

        def read() -> Source:
            header = images.read_header(data)
            plan = self._tiler.plan(*header.size, limits)
            digest, salt_digest = hashlib.sha256(data).digest(), hashlib.sha256(salt).digest()
            return Source(data, digest, salt_digest, header, plan)

        return read() if len(data) < _INLINE_HASH_BYTES else await asyncio.to_thread(read)

    async def encode(self, source: Source, wanted: range) -> AsyncGenerator[tuple[int, Rows]]:
        """Yields (first row's number, rows) for each part of the plan, cut to `wanted`."""
        plan = source.plan
        if not 0 <= wanted.start < wanted.stop <= plan.rows:
            raise invalid(
                f"it has {plan.rows} rows, and rows {wanted.start}..{wanted.stop} are wanted."
            )
        parts = plan.parts_for(wanted)
        tiles = sorted({run.tile for _, runs in parts for run in runs} - {SEPARATORS})
        keys = {tile: _Key(source.digest, source.salt, plan, tile) for tile in tiles}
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
        ready[SEPARATORS] = self._separators
        self._calls += 1
        self._waiting_bytes += len(source.data)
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
            self._waiting_bytes -= len(source.data)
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

    def _find(self, key: _Key) -> Rows | None:
        rows = self.cache.get(key)
        return self._partly_read.get(key) if rows is None else rows

    def _join(self, source: Source, keys: list[_Key]) -> dict[_Key, _Pending]:
        """Counts a call as waiting for these tiles, and starts those that no call has started."""
        loop = asyncio.get_running_loop()
        new = {key: _Pending(loop.create_future()) for key in keys if key not in self._pending}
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
        async with self._decoded_limit(source.plan):
            wanted = {key.tile: entry for key, entry in entries.items() if not entry.result.done()}
            if not wanted:
                return
            results = [entry.result for entry in wanted.values()]
            idle = len(self._pending) == len(wanted)
            try:
                await asyncio.get_running_loop().run_in_executor(
                    self._pool, self._preprocess, source, wanted, next(self._order), idle
                )
            except Exception as error:
                if not isinstance(error, ChiasmError):
                    log.exception("preprocessing an image failed")
                    self.batcher.check_device()
                for result in results:
                    if not result.done():
                        result.set_result(
                            error if isinstance(error, ChiasmError) else internal(error)
                        )
                return
            await asyncio.wait(results)

    def _decoded_limit(self, plan: TilePlan) -> asyncio.Semaphore:
        if plan.rows_per_tile > CHUNK_ROWS:
            return self._large
        return self._small if plan.rows <= _SMALL_ROWS else self._medium

    def _preprocess(
        self, source: Source, entries: dict[int, _Pending], order: int, early: bool
    ) -> None:
        """Runs in a thread of the pool, and hands the tiles to the batcher as they are ready."""
        plan = source.plan
        for tiles in self._preprocessor.tiles(
            source.data, source.header, plan, list(entries), early
        ):
            tasks = []
            for tile, pixels in tiles.items():
                entries[tile].decoded_at = time.monotonic()
                tasks.append(EncodeTask(pixels, plan.rows_per_tile, entries[tile].result, order))
            self.batcher.submit(tasks)


def _rows_of(result: TileResult) -> Rows:
    if isinstance(result, ChiasmError):
        # A copy, because several calls may raise it.
        raise ChiasmError(result.code, result.message)
    return result
