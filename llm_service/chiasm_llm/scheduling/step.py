"""The plan of one forward pass."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from chiasm_llm.scheduling.sequence import SequenceState


@dataclass(slots=True)
class StatePlan:
    """Where a chunk loads and stores recurrent state. One state is `state_blocks` cache blocks.

    No chunk of a step writes blocks that another chunk of that step reads or writes.
    """

    # The state before the chunk: the target itself, a snapshot, or None for zeros.
    source: "array[int] | None"
    # The sequence's own blocks, for the state after the chunk.
    target: "array[int]"
    # (length, blocks) for the state after the sequence's first `length` tokens, ascending, with
    # start < length <= start + count. A decoding chunk has none.
    snapshots: list[tuple[int, "array[int]"]]
    # The sequence's draft log, and the accepted tokens in it that the source does not yet hold. The
    # chunk's own draft replaces them there, and stays out of the target.
    log: Sequence[int] = ()
    replayed: int = 0


@dataclass(slots=True)
class Draft:
    """Guessed tokens, to follow a request's known ones."""

    source: str
    tokens: list[int]

    @property
    def is_prediction(self) -> bool:
        """Whether the tokens are the caller's, who is told how many were right."""
        return self.source == "prediction"

    def reject_from(self, index: int) -> None:
        """Keeps this token and later ones from being accepted, whatever is sampled."""
        self.tokens[index] = -2


@dataclass(slots=True)
class Chunk:
    """Consecutive positions of one request.

    Logits are computed for its last known token, and for each token of its draft.
    """

    sequence: SequenceState
    start: int
    count: int
    rope_offset: int
    blocks: "array[int]"
    # The ids at those positions, any draft's last. -1 - n stands for the token that the last step
    # sampled from its row n of logits.
    tokens: "array[int]"
    # Whether it reaches the end of the known tokens, so that the token sampled from it counts.
    samples: bool
    # Whether it takes the decode kernels, which compute each token as if it came alone.
    decoding: bool
    # M-RoPE: count × (time, height, width), flat. None: every axis is start + rope_offset + i.
    positions: "array[int] | None" = None
    # None for a model without recurrent state.
    state: StatePlan | None = None
    # Those of its positions whose logits score the prompt's next token.
    scored: range = range(0)
    draft: Draft | None = None

    @property
    def drafted(self) -> int:
        return len(self.draft.tokens) if self.draft else 0


@dataclass(slots=True)
class Features:
    """`count` feature rows from `offset` in a page, for the batch rows from `row` on."""

    row: int
    count: int
    page: int
    offset: int
    # The page's rows in float32, if they overflow its float16.
    float32: bytes | None


@dataclass(slots=True)
class Step:
    """One forward pass."""

    # Block copies, as target: source. All sources are read before any write, the forward's too.
    copies: dict[int, int]
    # The decoding chunks come first.
    chunks: list[Chunk] = field(default_factory=list)
    features: list[Features] = field(default_factory=list)
    # The device reads these until the step ends.
    spent_pages: list[int] = field(default_factory=list)
    # The batch rows of all chunks' scored positions.
    scored_rows: list[int] = field(default_factory=list)
    # One for each chunk and each draft token, in the order of their batch rows.
    logit_rows: int = 0
    # Whether the next step waits for this one's tokens. If not, it leaves out those who drafted.
    awaited: bool = False
    # Whether the MTP layer runs it in place of the model. Such a step is not the scheduler's.
    mtp_only: bool = False
