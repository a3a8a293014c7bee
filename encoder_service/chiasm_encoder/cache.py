"""A least-recently-used cache of tiles' features, bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable

from chiasm_encoder.runner import Rows

# What an entry costs besides its rows, so that tiny tiles are bounded too.
_ENTRY_BYTES = 1024


class FeatureCache:
    def __init__(self, limit_bytes: int) -> None:
        self.size_bytes = 0
        self._limit_bytes = limit_bytes
        self._entries: OrderedDict[Hashable, Rows] = OrderedDict()

    def get(self, key: Hashable) -> Rows | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, rows: Rows) -> None:
        if key not in self._entries:
            self._entries[key] = rows
            self.size_bytes += _cost(rows)
        while self.size_bytes > self._limit_bytes:
            self.size_bytes -= _cost(self._entries.popitem(last=False)[1])


def _cost(rows: Rows) -> int:
    return rows.nbytes + _ENTRY_BYTES
