"""Notices an answer that has fallen into a loop."""

from collections.abc import Iterable

import numpy as np

from chiasm.core.errors import invalid
from chiasm.core.generation import RepetitionDetection
from chiasm.core.limits import MAX_PATTERN_TOKENS


class RepetitionDetector:
    """Tells whether an answer ends in one pattern of tokens, repeated.

    The last `size × count` tokens are such a repetition exactly if each of the last
    `size × (count - 1)` equals the token `size` before it. So one counter for each size suffices.
    """

    def __init__(self, settings: RepetitionDetection, earlier: Iterable[int]) -> None:
        """`earlier` are the answer's tokens so far."""
        least, most = settings.min_pattern_size or 1, settings.max_pattern_size
        if not least <= most <= MAX_PATTERN_TOKENS or settings.min_count < 2:
            raise invalid(
                f"repetition_detection needs min_pattern_size <= max_pattern_size <= "
                f"{MAX_PATTERN_TOKENS}, and a min_count of at least 2.",
                "repetition_detection",
            )
        self._shortest = least
        self._needed = np.arange(least, most + 1) * (settings.min_count - 1)
        self._matches = np.zeros_like(self._needed)
        # The latest token first.
        self._recent = np.full(most, -1)
        for token in earlier:
            self.add(token)

    def add(self, token: int) -> bool:
        """Whether the answer repeats itself, with this token."""
        self._matches = (self._matches + 1) * (self._recent[self._shortest - 1 :] == token)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._matches >= self._needed).any())
