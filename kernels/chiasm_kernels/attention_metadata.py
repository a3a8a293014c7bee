"""Tells the attention kernels where each sequence's keys and values are.

A layer's keys, and its values, are a tensor [blocks, kv_heads, BLOCK_TOKENS, head_size] whose
blocks may lie any distance apart. The host divides the work into tables of four ints a row. A row
of zeros does nothing, so a kernel's grid can stay fixed in a CUDA graph while the batch changes.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import torch

from chiasm_kernels import gpus

BLOCK_TOKENS = 64
# The queries of one program in prefill.
QUERY_BLOCK_TOKENS = 64
# The most queries in a row of the vision tower's table, and those of one of its warpgroups.
VARLEN_BLOCK_TOKENS, VARLEN_GROUP_TOKENS = 192, 64
MAX_SPLITS = 64
# A run is up to this many consecutive decoding tokens of a sequence. They read its keys together.
RUN_TOKENS = 8
MAX_RUN_SPLITS = 16
# The least size of a split that does not depend on the batch.
_FIXED_SPLIT_BLOCKS = 8


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """A step's tables, as int32 tensors. The decoding tokens are the batch's first rows."""

    # The block tables of all sequences, end to end. `table` below is an offset into this.
    blocks: torch.Tensor
    # [n, 4] (length, table, first partial result, splits): a decoding token.
    decodes: torch.Tensor
    # [n, 4] (batch row, tokens, start, stop): a range of the positions that a run attends to.
    splits: torch.Tensor
    # [n, 4] (batch row, table, position, tokens): consecutive tokens of a prompt.
    query_blocks: torch.Tensor
    # Whether a run may have more than one token, which takes a wider kernel.
    has_runs: bool = False


@dataclass
class AttentionTables:
    """`AttentionMetadata` on the host, flat."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    decodes: list[int] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    query_blocks: list[int] = field(default_factory=list)
    has_runs: bool = False

    def to(self, device: torch.device) -> AttentionMetadata:
        def table(values: Sequence[int]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        decodes, splits, query_blocks = (
            table(values).view(-1, 4) for values in (self.decodes, self.splits, self.query_blocks)
        )
        return AttentionMetadata(table(self.blocks), decodes, splits, query_blocks, self.has_runs)


def decode_wave(device: torch.device, kv_heads: int, head_size: int) -> int:
    """How many KV splits the device runs at once. Shared memory limits those of large heads."""
    return max(1, gpus.multiprocessors(device) * (4 if head_size <= 128 else 3) // kv_heads)


def most_splits(decodes: int, wave: int | None) -> int:
    """The rows of `splits` that so many decoding tokens can need."""
    if wave is None:
        return decodes * MAX_RUN_SPLITS
    return min(decodes * MAX_SPLITS, decodes + 2 * wave)


def most_query_blocks(tokens: int, sequences: int) -> int:
    return tokens // QUERY_BLOCK_TOKENS + sequences


def plan_attention(
    sequences: Iterable[tuple[int, int, Sequence[int], bool]], wave: int | None
) -> AttentionTables:
    """Each sequence is (tokens cached, tokens new, block table, whether it decodes).

    Those that decode come first. Their keys are split so as to fill a `wave` or, without one, at
    places that depend only on each token's position.
    """
    tables = AttentionTables()
    # (the first token's length, tokens, table)
    runs: list[tuple[int, int, int]] = []
    query_blocks: list[tuple[int, int, int, int]] = []
    row = 0
    for start, count, blocks, decoding in sequences:
        table, stop = len(tables.blocks), start + count
        tables.blocks.extend(blocks[: -(-stop // BLOCK_TOKENS)])
        if decoding:
            assert not query_blocks, "decoding sequences come first"
            while start < stop:
                # A run stays in one block if splits are fixed, so that its tokens' splits agree.
                room = RUN_TOKENS if wave else min(RUN_TOKENS, BLOCK_TOKENS - start % BLOCK_TOKENS)
                runs.append((start + 1, min(room, stop - start), table))
                start += room
        else:
            for done in range(0, count, QUERY_BLOCK_TOKENS):
                tokens = min(QUERY_BLOCK_TOKENS, count - done)
                query_blocks.append((row + done, table, start + done, tokens))
        row += count
    _split_runs(tables, runs, wave)
    # The latest queries attend to the most keys, so their programs start first.
    for entry in sorted(query_blocks, key=lambda entry: -entry[2]):
        tables.query_blocks += entry
    return tables


def _split_runs(
    tables: AttentionTables, runs: list[tuple[int, int, int]], wave: int | None
) -> None:
    """Each split begins at a key that all of its run's tokens see."""
    used = [-(-length // BLOCK_TOKENS) for length, _, _ in runs]
    size, row, part = _split_blocks(used, wave) if wave else _FIXED_SPLIT_BLOCKS, 0, 0
    for (length, tokens, table), blocks in zip(runs, used, strict=True):
        most = MAX_SPLITS if wave and tokens == 1 else MAX_RUN_SPLITS
        stride = -(-blocks // min(most, -(-blocks // size))) * BLOCK_TOKENS
        splits = -(-length // stride)
        last = (splits - 1) * stride
        for start in range(0, last, stride):
            tables.splits += (row, tokens, start, start + stride)
        tables.splits += (row, tokens, last, length + tokens - 1)
        for token in range(tokens):
            tables.decodes += (length + token, table, part, splits)
            part += splits
        row += tokens
    tables.has_runs = row > len(runs)


def _split_blocks(lengths: list[int], wave: int) -> int:
    """The most blocks in a KV split. One limit for all keeps a long sequence from ending last.

    Splits are enlarged by up to 50% if that saves a further wave of thread blocks.
    """

    def splits(size: int) -> int:
        return sum(-(-length // size) for length in lengths)

    for room in (wave, 2 * wave):
        even = -(-sum(lengths) // room)
        sizes = range(even, even + even // 2 + 1)
        if splits(sizes[-1]) <= room:
            return sizes[bisect_left(sizes, -room, key=lambda size: -splits(size))]
    return even


def plan_varlen(lengths: Iterable[int]) -> list[int]:
    """The flat table of `varlen_attention`, for consecutive segments that attend to themselves.

    A row is (first query, queries, first key, end of the keys). Rows of zeros may follow the last.
    """
    table: list[int] = []
    start = 0
    for length in lengths:
        stop = start + length
        for row in range(start, stop, VARLEN_BLOCK_TOKENS):
            table += (row, min(VARLEN_BLOCK_TOKENS, stop - row), start, stop)
        start = stop
    return table


def varlen_wave(device: torch.device, heads: int) -> Fraction | None:
    """How many rows of that table Hopper's kernel runs at once. None on other devices."""
    return Fraction(gpus.multiprocessors(device), heads) if gpus.is_hopper(device) else None
