"""Turns an answer's bytes into text, holding back what may yet become a stop string."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The pieces that it returns join to the text of the whole answer, up to its stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped = False
        self._stop = stop
        self._decoder = _Utf8Decoder(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, last: bool) -> str:
        text = self._held + self._decoder.decode(data, last)
        if not self._stop:
            return text
        matches = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if matches:
            # The one that is complete first, so that token boundaries make no difference.
            self.stopped = True
            return text[: min(matches)[1]]
        cut = len(text) if last else self._safe_length(text)
        self._held = text[cut:]
        return text[:cut]

    def _safe_length(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stop):
                return start
        return len(text)
