"""Caches that are bounded in bytes: for tiles' features, and for files."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar

# What an entry costs besides its own bytes, so that tiny tiles are bounded too.
ENTRY_BYTES = 1024


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=_Sized)


class LruCache(Generic[Value]):
    """A least-recently-used cache, bounded in bytes."""

    def __init__(self, limit_bytes: int) -> None:
        self.size_bytes = 0
        self._limit_bytes = limit_bytes
        self._entries: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, value: Value) -> None:
        """An entry that could never fit evicts nothing."""
        if key not in self._entries and _cost(value) <= self._limit_bytes:
            self._entries[key] = value
            self.size_bytes += _cost(value)
        while self.size_bytes > self._limit_bytes:
            self.discard(next(iter(self._entries)))

    def discard(self, key: Hashable) -> None:
        if (value := self._entries.pop(key, None)) is not None:
            self.size_bytes -= _cost(value)


class ExpiringCache(LruCache[Value]):
    """An `LruCache` whose entries also leave `lifetime_s` after they were last put."""

    def __init__(self, limit_bytes: int, lifetime_s: float) -> None:
        super().__init__(limit_bytes)
        self._lifetime_s = lifetime_s
        self._timers: dict[Hashable, asyncio.TimerHandle] = {}

    def put(self, key: Hashable, value: Value) -> None:
        self.discard(key)
        self._timers[key] = asyncio.get_running_loop().call_later(
            self._lifetime_s, self.discard, key
        )
        super().put(key, value)

    def discard(self, key: Hashable) -> None:
        super().discard(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()


def _cost(value: _Sized) -> int:
    return value.nbytes + ENTRY_BYTES
