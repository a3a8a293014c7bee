"""The cache's blocks: who holds each one, and what the prefix cache keeps in it."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class _Snapshot:
    blocks: "array[int]"
    # None until the step that writes it has proved finite.
    prefix: bytes | None = None
    # The name of the prefix's whole blocks, and its length.
    stem: bytes = b""
    length: int = 0


class BlockPool:
    """Reference-counted blocks, each holding KV or a part of a recurrent state.

    A block that nobody holds counts as free, but keeps its contents until it is handed out again.
    KV and snapshots of state are evicted in one order, the least recently released first.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders: dict[int, int] = {}
        # Blocks from this number up have never been used.
        self._fresh = 0
        self._empty: list[int] = []
        # Free blocks with contents, in the order of eviction.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._prefixes_in: dict[int, list[bytes]] = {}
        self._snapshot_of: dict[bytes, _Snapshot] = {}
        self._snapshot_in: dict[int, _Snapshot] = {}
        self._snapshot_lengths: dict[bytes, Counter[int]] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def shortfall(self, shared: Sequence[int], new: int) -> int:
        """How many more free blocks `acquire` would need."""
        return max(0, new + sum(block not in self._holders for block in shared) - self.free)

    def acquire(self, shared: Sequence[int], new: int) -> list[int] | None:
        """Holds the `shared` blocks and `new` more, and returns the new ones. None: too few."""
        if self.shortfall(shared, new):
            return None
        for block in shared:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return [self._take() for _ in range(new)]

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def release(self, blocks: Iterable[int]) -> None:
        """Pass a sequence's last block first: a block is useless once an earlier one is evicted."""
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._prefixes_in or block in self._snapshot_in:
                    self._cached[block] = None
                else:
                    self._empty.append(block)

    def find(self, prefix: bytes) -> int | None:
        """The KV block in which this prefix ends."""
        return self._block_of.get(prefix)

    def publish(self, prefix: bytes, block: int) -> None:
        """Records that a prefix ends in this held block, which replaces a copy nobody holds."""
        assert block in self._holders
        if (old := self._block_of.get(prefix)) is not None:
            if old in self._holders:
                return
            self._prefixes_in[old].remove(prefix)
            if not self._prefixes_in[old]:
                del self._prefixes_in[old], self._cached[old]
                self._empty.append(old)
        self._block_of[prefix] = block
        self._prefixes_in.setdefault(block, []).append(prefix)

    def find_snapshot(self, prefix: bytes) -> "array[int] | None":
        """The blocks with the recurrent state after this prefix."""
        snapshot = self._snapshot_of.get(prefix)
        return snapshot.blocks if snapshot else None

    def snapshot_lengths(self, stem: bytes) -> Iterable[int]:
        """The lengths of the snapshots whose prefixes have these whole blocks, and no more."""
        return self._snapshot_lengths.get(stem, ())

    def acquire_snapshot(self, size: int) -> "array[int] | None":
        """Holds blocks for a new snapshot. Once released, it can be evicted even unpublished."""
        if (taken := self.acquire((), size)) is None:
            return None
        snapshot = _Snapshot(array("i", taken))
        self._snapshot_in.update(dict.fromkeys(taken, snapshot))
        return snapshot.blocks

    def publish_snapshot(
        self, blocks: "array[int]", prefix: bytes, stem: bytes, length: int
    ) -> None:
        if prefix in self._snapshot_of:
            self.drop_snapshot(blocks)
        elif snapshot := self._surviving(blocks):
            snapshot.prefix, snapshot.stem, snapshot.length = prefix, stem, length
            self._snapshot_of[prefix] = snapshot
            self._snapshot_lengths.setdefault(stem, Counter())[length] += 1

    def touch_snapshot(self, blocks: "array[int]") -> None:
        """Moves a snapshot to the back of the order of eviction."""
        if self._surviving(blocks) and blocks[0] in self._cached:
            for block in blocks:
                self._cached.move_to_end(block)

    def drop_snapshot(self, blocks: "array[int]") -> None:
        if (snapshot := self._surviving(blocks)) is None:
            return
        if snapshot.prefix is not None:
            del self._snapshot_of[snapshot.prefix]
            self._snapshot_lengths[snapshot.stem] -= Counter([snapshot.length])
            if not self._snapshot_lengths[snapshot.stem]:
                del self._snapshot_lengths[snapshot.stem]
        for block in blocks:
            del self._snapshot_in[block]
            if block in self._cached:
                del self._cached[block]
                self._empty.append(block)

    def _surviving(self, blocks: "array[int]") -> _Snapshot | None:
        """The snapshot for which this very array was made, unless it has been evicted."""
        snapshot = self._snapshot_in.get(blocks[0])
        return snapshot if snapshot and snapshot.blocks is blocks else None

    def _take(self) -> int:
        if not self._empty:
            self._reclaim()
        block = self._empty.pop()
        self._holders[block] = 1
        return block

    def _reclaim(self) -> None:
        if self._fresh < self.total:
            self._empty.append(self._fresh)
            self._fresh += 1
        elif snapshot := self._snapshot_in.get(oldest := next(iter(self._cached))):
            self.drop_snapshot(snapshot.blocks)
        else:
            del self._cached[oldest]
            for prefix in self._prefixes_in.pop(oldest):
                del self._block_of[prefix]
            self._empty.append(oldest)
