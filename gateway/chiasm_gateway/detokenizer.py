"""Turns an answer's bytes into text, holding back what may yet become a stop string."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The pieces that it returns join to the text of the whole answer, up to its stop string."""

    def __init__(
        self, stop: Sequence[str], *, keep_stop: bool = False, min_tokens: int = 0
    ) -> None:
        self.stopped = False
        self._stop = stop
        self._keep_stop = keep_stop
        self._unchecked_tokens = min_tokens
        self._decoder = _Utf8Decoder(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, last: bool) -> str:
        """Takes one token's bytes."""
        text = self._held + self._decoder.decode(data, last)
        if not self._stop:
            return text
        if self._unchecked_tokens:
            self._unchecked_tokens -= 1
            return text
        matches = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if matches:
            # The one that is complete first, so that token boundaries make no difference.
            self.stopped = True
            end, start = min(matches)
            return text[: end if self._keep_stop else start]
        cut = len(text) if last else safe_length(text, self._stop)
        self._held = text[cut:]
        return text[:cut]


def safe_length(text: str, marks: Sequence[str]) -> int:
    """How much of `text` lies before any end of it that could grow into one of the marks."""
    for start in range(max(0, len(text) - max(map(len, marks), default=0)), len(text)):
        tail = text[start:]
        if any(mark.startswith(tail) for mark in marks):
            return start
    return len(text)
