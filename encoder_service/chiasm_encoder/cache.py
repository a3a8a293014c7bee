"""Where tiles' features wait to be asked for again."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable

from chiasm_encoder.runner import Rows

# What an entry costs besides its rows, so that tiny tiles are bounded too.
ENTRY_BYTES = 1024


class FeatureCache:
    """A least-recently-used cache of tiles' features, bounded in bytes."""

    def __init__(self, limit_bytes: int) -> None:
        self.size_bytes = 0
        self._limit_bytes = limit_bytes
        self._entries: OrderedDict[Hashable, Rows] = OrderedDict()

    def get(self, key: Hashable) -> Rows | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, rows: Rows) -> None:
        """An entry that could never fit evicts nothing."""
        if key not in self._entries and _cost(rows) <= self._limit_bytes:
            self._entries[key] = rows
            self.size_bytes += _cost(rows)
        while self.size_bytes > self._limit_bytes:
            self.discard(next(iter(self._entries)))

    def discard(self, key: Hashable) -> None:
        if (rows := self._entries.pop(key, None)) is not None:
            self.size_bytes -= _cost(rows)


class ExpiringCache(FeatureCache):
    """A `FeatureCache` whose entries also leave `lifetime_s` after they were last put."""

    def __init__(self, limit_bytes: int, lifetime_s: float) -> None:
        super().__init__(limit_bytes)
        self._lifetime_s = lifetime_s
        self._timers: dict[Hashable, asyncio.TimerHandle] = {}

    def put(self, key: Hashable, rows: Rows) -> None:
        self.discard(key)
        self._timers[key] = asyncio.get_running_loop().call_later(
            self._lifetime_s, self.discard, key
        )
        super().put(key, rows)

    def discard(self, key: Hashable) -> None:
        super().discard(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()


def _cost(rows: Rows) -> int:
    return rows.nbytes + ENTRY_BYTES
