"""Names the prefixes of a sequence, by chaining a hash from block to block."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator


class Prefixes:
    """The names under which one sequence's prefixes are cached.

    A prefix is cached where it fills a block, and also at each of the `marks`. A picture ends in
    mid-block: without a mark there, a second question would need its last rows encoded again.
    """

    def __init__(
        self,
        keys: "array[int]",
        marks: Iterable[int],
        block_tokens: int,
        salt: str,
        answer_start: int | None = None,
    ) -> None:
        """With `answer_start`, later tokens are not the same as those tokens in a prompt."""
        self.keys = keys
        self._answer_start = answer_start
        self._block_tokens = block_tokens
        self._marks = sorted({mark for mark in marks if mark % block_tokens})
        self._salt = hashlib.sha256(salt.encode()).digest()
        # The name of the first n blocks. The root is a byte longer than any other name, so that no
        # salt can be chosen to equal one.
        self._chain = [self._salt + b"\0"]

    def set_long_rope(self, long_rope: bool) -> None:
        """LongRoPE rotates a long sequence's keys by other angles, so they get other names."""
        if (root := self._salt + bytes([long_rope])) != self._chain[0]:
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

    def begins_like(self, other: "Prefixes", length: int) -> bool:
        """Whether both have the same prefix of this length. One key settles most cases."""
        same_key = self.keys[length - 1 : length] == other.keys[length - 1 : length]
        return same_key and self.name(length) == other.name(length)

    def common_lengths(self, other: "Prefixes", after: int, upto: int) -> Iterator[int]:
        """Those of `lengths` at which `other` caches the same prefix."""
        for length in self.lengths(after, upto):
            if not self.begins_like(other, length):
                return
            if length % self._block_tokens == 0 or length in other._marks:
                yield length

    def _extend(self, blocks: int, tokens: int) -> bytes:
        start = blocks * self._block_tokens
        keys = self.keys[start : start + tokens].tobytes()
        if self._answer_start is not None and 0 <= self._answer_start - start < tokens:
            keys += (self._answer_start - start).to_bytes(2)
        return hashlib.sha256(self._chain[blocks] + keys).digest()
