"""Who holds each block of the KV cache, and which blocks hold which prefixes."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block that nobody holds keeps its prefixes until it is handed out again."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders: dict[int, int] = {}
        # Blocks from this number up have never been used.
        self._fresh = 0
        self._empty: list[int] = []
        # Free blocks with prefixes, in the order of eviction.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._prefixes_of: dict[int, list[bytes]] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def find(self, prefix: bytes) -> int | None:
        """The block in which this prefix ends."""
        return self._block_of.get(prefix)

    def publish(self, prefix: bytes, block: int) -> None:
        assert block in self._holders
        if prefix not in self._block_of:
            self._block_of[prefix] = block
            self._prefixes_of.setdefault(block, []).append(prefix)

    def acquire(self, shared: Sequence[int], new: int) -> list[int] | None:
        """Holds the `shared` blocks and `new` more, and returns them all; or none, if too few."""
        if new + sum(block not in self._holders for block in shared) > self.free:
            return None
        for block in shared:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return [*shared, *(self._take() for _ in range(new))]

    def release(self, blocks: Iterable[int]) -> None:
        """Pass a sequence's last block first: a block is useless once an earlier one is evicted."""
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._prefixes_of:
                    self._cached[block] = None
                else:
                    self._empty.append(block)

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._fresh < self.total:
            block, self._fresh = self._fresh, self._fresh + 1
        else:
            block, _ = self._cached.popitem(last=False)
            for prefix in self._prefixes_of.pop(block):
                del self._block_of[prefix]
        self._holders[block] = 1
        return block
