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

import numpy as np

from chiasm.core import images
from chiasm.core.errors import ChiasmError, Code, internal, invalid
from chiasm.core.generation import ImageLimits
from chiasm.core.limits import MAX_TILES
from chiasm.models import TilePlan, Tiler
from chiasm.models.tiling import SEPARATORS
from chiasm_encoder.batcher import Batcher, EncodeTask
from chiasm_encoder.cache import FeatureCache
from chiasm_encoder.preprocessor import Preprocessor
from chiasm_encoder.runner import Rows

log = logging.getLogger(__name__)

# Other images wait as files, which are far smaller than their pixels.
_MAX_DECODED_IMAGES = 8
_MAX_CALLS = 1024
_MAX_WAITING_BYTES = 2 << 30
_INLINE_HASH_BYTES = 1 << 20

_Key = tuple[bytes, TilePlan, int]


@dataclass
class Source:
    data: bytes
    digest: bytes
    header: images.Header
    plan: TilePlan
    # When the first tile that the call waited for was cut. 0 while it has waited for none.
    decoded_at: float = 0.0


@dataclass
class _Claim:
    """A tile that is being encoded, and how many calls wait for it."""

    result: "asyncio.Future[Rows | ChiasmError]"
    calls: int = 0
    decoded_at: float = 0.0


class Encoder:
    def __init__(
        self,
        tiler: Tiler,
        separators: Rows,
        preprocessor: Preprocessor,
        batcher: Batcher,
        cache: FeatureCache,
        pool: Executor,
    ) -> None:
        self.batcher = batcher
        self.cache = cache
        self.tiles_asked = self.tiles_cached = 0
        self._tiler = tiler
        self._separators = separators
        self._preprocessor = preprocessor
        self._pool = pool
        self._claims: dict[_Key, _Claim] = {}
        self._decoding = asyncio.Semaphore(_MAX_DECODED_IMAGES)
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns = itertools.count()
        self._calls = 0
        self._waiting_bytes = 0

    @property
    def tiles_waiting(self) -> int:
        return len(self._claims)

    async def open(self, data: bytes, max_tiles: int) -> Source:
        if max_tiles > MAX_TILES:
            raise invalid(f"max_tiles is {max_tiles}; the limit is {MAX_TILES}.")
        if self._calls >= _MAX_CALLS or self._waiting_bytes > _MAX_WAITING_BYTES:
            raise ChiasmError(
                Code.OVERLOADED, f"{self._calls} images already wait for this encoder."
            )

        def read() -> Source:
            header = images.read_header(data)
            plan = self._tiler.plan(*header.size, ImageLimits(max_tiles))
            return Source(data, hashlib.sha256(data).digest(), header, plan)

        return read() if len(data) < _INLINE_HASH_BYTES else await asyncio.to_thread(read)

    async def encode(self, source: Source, wanted: range) -> AsyncGenerator[tuple[int, Rows]]:
        """Yields (first row's number, rows) for each part in turn, trimmed to the wanted rows."""
        plan = source.plan
        if not 0 <= wanted.start < wanted.stop <= plan.rows:
            raise invalid(
                f"it has {plan.rows} rows, and rows {wanted.start}..{wanted.stop} are wanted."
            )
        parts = plan.parts_for(wanted)
        tiles = sorted({run.tile for _, runs in parts for run in runs} - {SEPARATORS})
        keys = {tile: (source.digest, plan, tile) for tile in tiles}
        ready = {t: rows for t, key in keys.items() if (rows := self.cache.get(key)) is not None}
        claims = self._claim(source, [key for tile, key in keys.items() if tile not in ready])
        self.tiles_asked += len(tiles)
        self.tiles_cached += len(ready)
        ready[SEPARATORS] = self._separators
        self._calls += 1
        self._waiting_bytes += len(source.data)
        try:
            for first, runs in parts:
                for tile in {run.tile for run in runs} - ready.keys():
                    result = await asyncio.shield(claims[keys[tile]].result)
                    if isinstance(result, ChiasmError):
                        raise ChiasmError(result.code, result.message)
                    ready[tile] = result
                    source.decoded_at = source.decoded_at or claims[keys[tile]].decoded_at
                pieces = [ready[run.tile][run.start : run.stop] for run in runs]
                rows = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
                start = max(wanted.start, first)
                yield start, rows[start - first : wanted.stop - first]
        finally:
            self._calls -= 1
            self._waiting_bytes -= len(source.data)
            for key, claim in claims.items():
                claim.calls -= 1
                if not claim.calls and claim.result.cancel():
                    del self._claims[key]

    def _claim(self, source: Source, keys: list[_Key]) -> dict[_Key, _Claim]:
        loop = asyncio.get_running_loop()
        new = {key: _Claim(loop.create_future()) for key in keys if key not in self._claims}
        for key, claim in new.items():
            claim.result.add_done_callback(functools.partial(self._settle, key))
        if new:
            self._claims |= new
            task = loop.create_task(self._compute(source, new))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        for key in keys:
            self._claims[key].calls += 1
        return {key: self._claims[key] for key in keys}

    def _settle(self, key: _Key, future: "asyncio.Future[Rows | ChiasmError]") -> None:
        if not future.cancelled():
            del self._claims[key]
            if not isinstance(result := future.result(), ChiasmError):
                self.cache.put(key, result)

    async def _compute(self, source: Source, claims: dict[_Key, _Claim]) -> None:
        async with self._decoding:
            wanted = {key[2]: claim for key, claim in claims.items() if not claim.result.done()}
            if not wanted:
                return
            results = [claim.result for claim in wanted.values()]
            idle = len(self._claims) == len(wanted)
            try:
                await asyncio.get_running_loop().run_in_executor(
                    self._pool, self._cut, source, wanted, next(self._turns), idle
                )
            except Exception as error:
                if not isinstance(error, ChiasmError):
                    log.exception("cutting an image failed")
                    self.batcher.check_device()
                for result in results:
                    if not result.done():
                        result.set_result(
                            error if isinstance(error, ChiasmError) else internal(error)
                        )
                return
            await asyncio.wait(results)

    def _cut(self, source: Source, claims: dict[int, _Claim], turn: int, early: bool) -> None:
        for lot in self._preprocessor.cut(
            source.data, source.header, source.plan, list(claims), early
        ):
            for tile in lot:
                claims[tile].decoded_at = time.monotonic()
            self.batcher.submit([EncodeTask(lot[tile], claims[tile].result, turn) for tile in lot])
