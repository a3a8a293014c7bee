"""The plan of one forward pass."""

from array import array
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
    # start < length <= start + count. Only chunks of more than one token have any.
    snapshots: list[tuple[int, "array[int]"]]


@dataclass(slots=True)
class Chunk:
    """Consecutive positions of one request. The logits of its last one are computed."""

    sequence: SequenceState
    start: int
    count: int
    rope_offset: int
    blocks: "array[int]"
    # The ids at those positions. -1 - n stands for the token sampled in the last step's row n.
    tokens: "array[int]"
    # Whether it reaches the end of the known tokens, so that the token sampled from it counts.
    samples: bool
    # M-RoPE: count × (time, height, width), flat. None: every axis is start + rope_offset + i.
    positions: "array[int] | None" = None
    # None for a model without recurrent state.
    state: StatePlan | None = None
    # Those of its positions whose logits score the prompt's next token.
    scored: range = range(0)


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
    # The one-token chunks come first.
    chunks: list[Chunk] = field(default_factory=list)
    features: list[Features] = field(default_factory=list)
    # The device reads these until the step ends.
    spent_pages: list[int] = field(default_factory=list)
    # The batch rows of all chunks' scored positions.
    scored_rows: list[int] = field(default_factory=list)
