"""Names the prefixes of a sequence, by chaining a hash from block to block."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator


class Prefixes:
    """A prefix is cached where it fills a block, and also at each of the `marks`.

    An image ends mid-block. Without a mark there, a second question would need its last rows from
    the encoder again.
    """

    def __init__(self, keys: "array[int]", marks: Iterable[int], block_tokens: int) -> None:
        self.keys = keys
        self._block_tokens = block_tokens
        self._marks = sorted({mark for mark in marks if mark % block_tokens})
        # The name of the first n blocks.
        self._chain = [b""]

    def rename(self, root: bytes) -> None:
        """Keeps these prefixes apart from the same tokens under another root."""
        if root != self._chain[0]:
            self._chain = [root]

    def lengths(self, after: int, upto: int) -> Iterator[int]:
        """The lengths in after+1..upto at which a prefix is cached, in ascending order."""
        size, marks = self._block_tokens, self._marks
        index = bisect_right(marks, after)
        for boundary in range(after // size * size + size, upto + size, size):
            while index < len(marks) and marks[index] < min(boundary, upto + 1):
                yield marks[index]
                index += 1
            if boundary <= upto:
                yield boundary

    def name(self, length: int) -> bytes:
        blocks, rest = divmod(length, self._block_tokens)
        while len(self._chain) <= blocks:
            self._chain.append(self._extend(len(self._chain) - 1, self._block_tokens))
        return self._extend(blocks, rest) if rest else self._chain[blocks]

    def _extend(self, blocks: int, tokens: int) -> bytes:
        start = blocks * self._block_tokens
        keys = self.keys[start : start + tokens]
        return hashlib.sha256(self._chain[blocks] + keys.tobytes()).digest()
