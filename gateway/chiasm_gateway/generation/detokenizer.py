"""Turns an answer's bytes into text, holding back what may yet become a stop string."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """An incremental decoder. Its outputs join to the whole answer, up to its stop string."""

    def __init__(
        self, stop: Sequence[str], *, keep_stop: bool = False, min_tokens: int = 0
    ) -> None:
        # The stop string that has ended the answer.
        self.stopped: str | None = None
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
            # The stop string that ends first wins, so that token boundaries make no difference.
            end, start = min(matches)
            self.stopped = text[start:end]
            return text[: end if self._keep_stop else start]
        cut = len(text) if last else safe_length(text, self._stop)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Returns the text that is held back, and starts afresh."""
        text, self._held = self._held + self._decoder.decode(b"", True), ""
        return text


def safe_length(text: str, marks: Sequence[str]) -> int:
    """The length of `text` without its longest suffix that could grow into one of the marks."""
    for start in range(max(0, len(text) - max(map(len, marks), default=0)), len(text)):
        tail = text[start:]
        if any(mark.startswith(tail) for mark in marks):
            return start
    return len(text)
