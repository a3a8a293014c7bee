"""A request, as the scheduler sees it."""

from array import array
from collections import deque
from dataclasses import dataclass

from chiasm.core.generation import FinishReason
from chiasm_llm.messages import Submit
from chiasm_llm.scheduling.prefixes import Prefixes


@dataclass(slots=True)
class FeatureSlice:
    """Rows of one tile at consecutive positions. It waits for a page, then for its rows."""

    image: int
    row_start: int
    position: int
    rows: int
    ticket: int | None = None
    page: int | None = None
    arrived: bool = False
    wide: bytes | None = None


class SequenceState:
    """A count of known tokens and a count of computed ones. Steps close the gap."""

    def __init__(self, submit: Submit, block_tokens: int) -> None:
        self.id = submit.request
        self.prompt_tokens = submit.prompt_tokens
        self.limit = submit.limit
        self.spans = submit.spans
        self.sampling = submit.sampling
        self.adjusts_logits = submit.sampling.adjusts_logits()
        self.stop_token_ids = submit.stop_token_ids
        self.canary = submit.canary
        self.tokens = array("i", submit.tokens)
        # The last mark lets the same prompt, asked again, compute a single token.
        marks = [span.position + span.length for span in self.spans] + [self.prompt_tokens - 1]
        self.prefixes = Prefixes(array("q", submit.keys), marks, block_tokens)

        # A new array on each admission, by which a step in flight sees that it is out of date.
        self.blocks = array("i")
        # Positions that launched steps have computed.
        self.computed = 0
        # What is added to a position to find its row in the table of RoPE angles.
        self.rope_offset = 0
        # Positions whose prefixes were offered to the cache.
        self.published = 0
        # Tokens that launched steps have drawn but the host has not read, and the last one's row.
        self.unread = 0
        self.unread_row = 0
        # The image rows that are not yet computed, in order.
        self.pieces: deque[FeatureSlice] = deque()
        self.ended = False

    @property
    def known(self) -> int:
        return len(self.tokens) + self.unread

    def computable(self, most: int) -> tuple[int, bool]:
        """How many more positions can be computed now, and if they end at rows on their way."""
        stop = min(self.known, self.computed + most)
        for piece in self.pieces:
            if piece.position >= stop:
                break
            if not piece.arrived:
                # Rows without a page may be waiting for the very pages that this request holds.
                return piece.position - self.computed, piece.page is not None
        return stop - self.computed, False

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.prefixes.keys.append(token)
        if token in self.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None
