"""What the Gated DeltaNet kernels take: a layer's weights, its state, and a step's tables.

A sequence's state lies in ordinary cache blocks, as one record for each layer and value head: an
fp32 matrix [key_size, value_size], its deferred updates, and then the convolution's last inputs
[width - 1, query + key + value]. Value heads that share a key head each keep a copy of its inputs,
so that no two programs update the same record.

A token changes the matrix to `fade * matrix + outer(key, change)`. A decode kernel may *defer*
that: it stores only the key, the change and the fade, and whoever loads the matrix applies them
first. The result is the same, and most steps then read the matrix without writing it. The updates
follow their count, which is repeated for each column, since prefill gives the columns to several
programs.

A state cannot be rewound, so draft tokens never reach it. Their inputs go to the sequence's *draft
log*, in other blocks, and its next step begins by replaying those that were accepted. The log too
has a record for each layer and value head, with an entry for each token: the head's query, key and
value before the convolution, and then its b and a.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# Tokens that the chunked delta rule solves together.
CHUNK_TOKENS = 64
# In place of a table: the sequence starts from zeros.
NO_STATE = -1
# The elements that b and a take in an entry of the draft log, which keep the next entry aligned.
LOGGED_GATES = 8
# The most updates that a record defers, and the fp32 words that each takes for its fade.
DEFERRED_UPDATES, FADE_WORDS = 3, 8


def history_start(key_size: int, value_size: int) -> int:
    """The fp32 words that come before the convolution's inputs in a record."""
    return (key_size + 1) * value_size + DEFERRED_UPDATES * (key_size + value_size + FADE_WORDS)


@dataclass(frozen=True)
class DeltaNetWeights:
    """One layer's parameters, apart from its projections."""

    key_heads: int
    key_size: int
    # [width, channels]. The channels are all queries, then all keys, then all values.
    conv: Tensor
    # fp32 [value_heads]. A token's log decay is rate * softplus(a + dt_bias).
    rates: Tensor
    dt_bias: Tensor
    # [value_size]
    norm: Tensor
    eps: float

    @property
    def value_heads(self) -> int:
        return len(self.rates)

    @property
    def value_size(self) -> int:
        return len(self.norm)


@dataclass(frozen=True)
class StateCache:
    """One layer's view of the cache blocks."""

    # Both are [blocks, records in a block, record], over the same memory: as fp32 for the matrices,
    # and in the model's dtype for the convolution's inputs.
    matrices: Tensor
    histories: Tensor
    # The same memory again, as [blocks, records in a block, record] of draft logs.
    logs: Tensor
    # The number of this layer's first record within a state.
    first_record: int

    @classmethod
    def of(
        cls, pool: Tensor, record_bytes: int, first_record: int, log_bytes: int = 0
    ) -> "StateCache":
        """`pool` is [blocks, elements], in the model's dtype. `log_bytes` are a log record's."""

        def records(size_bytes: int) -> Tensor:
            size = size_bytes // pool.itemsize
            return torch.unflatten(pool[:, : pool.shape[1] // size * size], 1, (-1, size))

        states, logs = records(record_bytes), records(log_bytes or record_bytes)
        return cls(states.view(torch.float32), states, logs, first_record)


@dataclass(frozen=True, eq=False)
class StateMetadata:
    """A step's tables, as int32 tensors. A row of zeros does nothing.

    `source`, `target` and `log` are offsets into `blocks`, at which their block numbers begin.
    """

    blocks: Tensor
    # [n, 4] (first batch row, tokens, source, target): a decoding sequence, without its draft.
    decodes: Tensor
    # [n, 4] (draft tokens, tokens to replay, log, 0), for the same sequences.
    drafts: Tensor
    # [n, 4] (first segment, end of the segments, source, 0): a sequence in prefill.
    sequences: Tensor
    # [n, 4] (first chunk, first batch row, end of the rows, target): tokens up to a saved state.
    segments: Tensor
    # [n, 4] (first batch row, tokens, the sequence's earlier tokens in this step, source)
    chunks: Tensor


@dataclass
class StateTables:
    """`StateMetadata` on the host, flat."""

    blocks: "array[int]"
    decodes: list[int] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)
    segments: list[int] = field(default_factory=list)
    chunks: list[int] = field(default_factory=list)

    def to(self, device: torch.device) -> StateMetadata:
        blocks, *tables = (
            torch.tensor(values, dtype=torch.int32, device=device) for values in vars(self).values()
        )
        return StateMetadata(blocks, *(table.view(-1, 4) for table in tables))


# A state's blocks, and how many of a sequence's new tokens it holds when it is written.
Save = tuple[int, Sequence[int]]


class Decoding(NamedTuple):
    """What a decoding sequence does besides its known tokens."""

    # Tokens after the known ones. They have batch rows, and are logged instead of saved.
    drafted: int = 0
    # Tokens of the last step's draft to take into the state first.
    replayed: int = 0
    # The blocks of its draft log.
    log: Sequence[int] = ()


# The state that a sequence starts from, those that it saves, and None if it is in prefill.
StateWork = tuple[Sequence[int] | None, Sequence[Save], Decoding | None]


def plan_states(sequences: Iterable[StateWork], blocks: "array[int]") -> StateTables:
    """A sequence's last save is at the end of its known tokens. A decoding one has no other.

    The block numbers of states and logs are appended to `blocks`.
    """
    tables, row = StateTables(blocks), 0

    def table_of(state: Sequence[int]) -> int:
        blocks.extend(state)
        return len(blocks) - len(state)

    for start, saves, decoding in sequences:
        source = NO_STATE if start is None else table_of(start)
        count, last = saves[-1]
        if decoding is not None:
            drafted, replayed, log = decoding
            tables.decodes += (row, count, source, source if last is start else table_of(last))
            tables.drafts += (drafted, replayed, table_of(log) if log else NO_STATE, 0)
            row += drafted
        else:
            first, done = len(tables.segments) // 4, 0
            tables.sequences += (first, first + len(saves), source, 0)
            for stop, state in saves:
                tables.segments += (
                    len(tables.chunks) // 4,
                    row + done,
                    row + stop,
                    table_of(state),
                )
                for before in range(done, stop, CHUNK_TOKENS):
                    tables.chunks += (
                        row + before,
                        min(CHUNK_TOKENS, stop - before),
                        before,
                        source,
                    )
                done = stop
        row += count
    return tables
