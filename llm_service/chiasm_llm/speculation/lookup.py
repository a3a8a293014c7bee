"""Sources that look the answer's last tokens up in a text: the prediction, or the request itself.

Texts are searched as bytes. That needs no index, whose building would hold up a step.
"""

from array import array

from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.speculation.sources import Guess, Guesser

_TOKEN_BYTES = array("i").itemsize
_NGRAM_SIZES = (2, 4, 8)
# A lost prediction is found again by the answer's last tokens: by so many of them, within so many
# tokens of where it was lost. The shorter a match, the nearer it must be to mean anything.
_NEARBY_TOKENS = 2048
_SEARCHES = ((6, _NEARBY_TOKENS), (3, _NEARBY_TOKENS), (2, 128), (1, 8))
# A match of this many tokens is taken for the true place in the prediction.
_CONFIRMING_RUN = 3
# Bytes may also match across tokens, and in a run of one token they may do so at every one. A
# search gives up after this many such matches, since all requests wait for it.
_MOST_FINDS = 16


class Ngrams:
    """Guesses that the answer goes on as its last tokens did before, in it or in the prompt."""

    name, prior = "ngram", 0.3

    def guesser(self, sequence: SequenceState) -> Guesser:
        return _NgramCursor(sequence.tokens)


class _NgramCursor:
    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._text = bytearray()
        # The last `_run` tokens also came `_distance` tokens earlier.
        self._distance = self._run = 0

    def __call__(self, most: int) -> Guess | None:
        tokens, seen = self._tokens, len(self._text) // _TOKEN_BYTES
        new = tokens[seen:]
        self._text += new
        if self._run and tokens[seen - self._distance : -self._distance] == new:
            self._run += len(new)
        else:
            self._search()
        if not self._run:
            return None
        start = len(tokens) - self._distance
        # A match that overlaps the end is a loop, and goes on looping.
        guess = tokens[start : start + most] * -(-most // self._distance)
        return Guess(guess[:most], self._run)

    def _search(self) -> None:
        """Finds the latest of the longest matches."""
        length, self._run = len(self._tokens), 0
        stop = length - 1
        for size in _NGRAM_SIZES:
            if (start := _last(self._text, self._tokens[-size:].tobytes(), 0, stop)) < 0:
                return
            stop = start + size
            self._distance, self._run = length - stop, size


class Prediction:
    """Guesses that the answer follows the caller's prediction, with some edits."""

    name, prior = "prediction", 0.7

    def guesser(self, sequence: SequenceState) -> Guesser:
        """There is one for every request, since a prediction may come late."""
        return _PredictionCursor(sequence)


class _PredictionCursor:
    def __init__(self, sequence: SequenceState) -> None:
        self._sequence = sequence
        self._start(b"")

    def _start(self, text: bytes) -> None:
        self._text, self._ids = text, array("i", text)
        self._seen = self._searched_all = self._sequence.prompt_tokens
        # The index of the next guess, None while lost, and the last one that was confirmed.
        self._at: int | None = 0
        self._anchor = self._run = 0

    def __call__(self, most: int) -> Guess | None:
        sequence = self._sequence
        if not sequence.prediction:
            return None
        if sequence.prediction is not self._text:
            self._start(sequence.prediction)
        self._follow(sequence.tokens[self._seen :])
        self._seen = len(sequence.tokens)
        if self._at is None:
            self._search()
        if self._at is None:
            return None
        return Guess(self._ids[self._at : self._at + most], self._run)

    def _follow(self, new: "array[int]") -> None:
        ids, at, run = self._ids, self._at, self._run
        for token in new:
            if at is None or at >= len(ids):
                at = None
                break
            if token == ids[at]:
                at, run = at + 1, run + 1
                if run >= min(_CONFIRMING_RUN, at):
                    self._anchor = at
            elif run > 1 or at == self._anchor:
                at, run = at + 1, 0  # one wrong token is most often a replaced one
            else:
                at = None
        self._at, self._run = at, run

    def _search(self) -> None:
        """Finds the match that is nearest after the anchor, or else before it."""
        tokens, anchor, text = self._sequence.tokens, self._anchor, self._text
        # All of a long prediction is searched only now and then, which bounds the cost of a token.
        everywhere = (len(tokens) - self._searched_all) * _NEARBY_TOKENS >= len(self._ids)
        if everywhere:
            self._searched_all = len(tokens)
        for size, reach in _SEARCHES:
            if size > len(tokens) - self._sequence.prompt_tokens:
                continue
            if everywhere and reach == _NEARBY_TOKENS:
                reach = len(self._ids)
            pattern = tokens[-size:].tobytes()
            start = _first(text, pattern, max(0, anchor + 1 - size), anchor + reach)
            if start < 0 and size > 1:
                start = _last(text, pattern, max(0, anchor - reach), anchor)
            if start >= 0:
                self._at, self._run = start + size, size
                return


def _first(text: bytes, pattern: bytes, start: int, stop: int) -> int:
    """The index of the first token of the first match within tokens start..stop, or -1."""
    begin, end = start * _TOKEN_BYTES, stop * _TOKEN_BYTES
    for _ in range(_MOST_FINDS):
        if (found := text.find(pattern, begin, end)) < 0 or found % _TOKEN_BYTES == 0:
            return found // _TOKEN_BYTES
        begin = found + 1
    return -1


def _last(text: bytes | bytearray, pattern: bytes, start: int, stop: int) -> int:
    begin, end = start * _TOKEN_BYTES, stop * _TOKEN_BYTES
    for _ in range(_MOST_FINDS):
        if (found := text.rfind(pattern, begin, end)) < 0 or found % _TOKEN_BYTES == 0:
            return found // _TOKEN_BYTES
        end = found + len(pattern) - 1
    return -1
