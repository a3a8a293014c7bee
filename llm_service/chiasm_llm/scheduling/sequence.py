"""A request, as the scheduler sees it."""

import math
from array import array
from collections import deque
from dataclasses import dataclass

from chiasm.core.generation import FinishReason
from chiasm_llm.messages import Submit
from chiasm_llm.scheduling.prefixes import Prefixes

# A priority ahead of any that a client can give.
FIRST = -math.inf


@dataclass(slots=True)
class FeatureSlice:
    """Up to a page of an image's feature rows. It waits for a page, then for the rows."""

    image: int
    row_start: int
    position: int
    rows: int
    ticket: int | None = None
    page: int | None = None
    arrived: bool = False
    # The rows, if they overflow the page's float16.
    float32: bytes | None = None


class SequenceState:
    """One request's tokens, of which a first part is computed. Steps close the gap."""

    def __init__(
        self, submit: Submit, block_tokens: int, *, has_state: bool, invariant: bool = False
    ) -> None:
        """`invariant` is the `Budget`'s."""
        self.id = submit.request
        self.prompt_tokens = submit.prompt_tokens
        self.limit = submit.limit
        self.spans = submit.spans
        self.sampling = submit.sampling
        self.adjusts_logits = submit.sampling.adjusts_logits()
        self.stop_token_ids = submit.stop_token_ids
        self.canary = submit.canary
        # The canary has a queue of its own, under a name that no client can send.
        self.tenant = "\0canary" if submit.canary else submit.tenant
        self.weight = submit.tenant_weight
        self.priority: float = submit.priority
        self.tokens = array("i", submit.tokens)
        # Its prompt is cut into chunks, and taken from the cache, only at multiples of this.
        self.cut_multiple = block_tokens if invariant else 1
        self.cache_points = list(map(self.cut_before, submit.cache_points)) if has_state else []
        # The last mark lets the same prompt, asked again, compute a single token.
        marks = [*self.picture_ends(), *self.cache_points, self.cut_before(self.prompt_tokens - 1)]
        # Each adapter computes other keys and values from the same tokens.
        self.adapter, salt = submit.adapter, f"{submit.adapter} {submit.cache_salt}"
        # The decode kernels round differently, so a prompt must then not reuse an answer's KV.
        answer_start = self.prompt_tokens if invariant else None
        self.prefixes = Prefixes(array("q", submit.keys), marks, block_tokens, salt, answer_start)
        # The positions whose logits are still to score the prompt's next token.
        self.unscored = range(
            0 if self.sampling.prompt_logprobs is None else self.prompt_tokens - 1
        )
        # M-RoPE: three axes for each position up to the last picture's end. Later positions are
        # equal on all axes, and shifted by the delta.
        self.mrope_positions = array("i", submit.mrope_positions)
        self.mrope_delta = submit.mrope_delta
        self.prediction = submit.prediction

        # Empty while it waits. Each start makes a new array, by which a step in flight can tell
        # that its chunk was preempted.
        self.blocks = array("i")
        # Its own recurrent state, and the snapshot that it holds until its first chunk is planned.
        self.state = array("i")
        self.resume_from: array[int] | None = None
        # The lengths at which it means to save a snapshot, and the snapshots that it has used.
        self.snapshot_points: list[int] = []
        self.snapshots: list[array[int]] = []
        # While it has drafts: the blocks of its draft log, and the accepted tokens that wait there.
        self.draft_log = array("i")
        self.logged = 0
        # Positions that are cached or in launched steps, without draft tokens that may yet be
        # rejected. While it waits: those it expects cached.
        self.computed = 0
        # Whether its prefill is all planned, so that each step adds one token.
        self.decoding = False
        # LongRoPE: what is added to a position to find its row in the table of angles.
        self.rope_offset = 0
        # Positions whose prefixes were offered to the cache.
        self.published = 0
        # Tokens that launched steps have sampled but the host has not read, and the row of logits
        # of the last one.
        self.unread = 0
        self.unread_row = 0
        # Whether a launched step holds a draft, so that nobody knows how long the sequence is.
        self.verifying = False
        # The feature rows that are not yet computed, in order.
        self.slices: deque[FeatureSlice] = deque()
        self.ended = False

    @property
    def known(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def reusable(self) -> int:
        """How many positions may come from the cache, since nothing needs their logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def cut_before(self, length: int) -> int:
        """The last length up to this one at which the prompt may be cut."""
        return length - length % self.cut_multiple

    def picture_ends(self) -> list[int]:
        return [self.cut_before(span.position + span.length) for span in self.spans]

    def has_rows(self, start: int, stop: int) -> bool:
        """Whether any of these positions holds a feature row."""
        return start < stop and any(
            span.position < stop and start < span.position + span.length for span in self.spans
        )

    def awaits_rows(self) -> bool:
        """Whether the encoder has been asked for rows that have not come."""
        return any(part.page is not None and not part.arrived for part in self.slices)

    def computable(self, most: int) -> tuple[int, bool]:
        """How many more positions can be computed now, and if they end at rows on their way."""
        stop = min(self.known, self.computed + most)
        for part in self.slices:
            if part.position >= stop:
                break
            if not part.arrived:
                # Rows without a page may be waiting for the very pages that this request holds.
                return part.position - self.computed, part.page is not None
        return stop - self.computed, False

    def positions(self, start: int, stop: int) -> "array[int] | None":
        """As `Chunk.positions`."""
        listed = len(self.mrope_positions) // 3
        if start >= listed:
            return None
        later = range(listed + self.mrope_delta, stop + self.mrope_delta)
        positions = self.mrope_positions[3 * start : 3 * stop]
        positions.extend([position for position in later for _ in range(3)])
        return positions

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        self.prefixes.keys.append(token)
        if token in self.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None
