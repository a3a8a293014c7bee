"""Tells the attention kernels where each sequence's keys and values are.

A layer's keys, and its values, are a tensor [blocks, kv_heads, BLOCK_TOKENS, head_size] whose
blocks may lie any distance apart. The host divides the work into tables of four ints a row. A row
of zeros does nothing, so a kernel's grid can stay fixed in a CUDA graph while the batch changes.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from chiasm_kernels import gpus

BLOCK_TOKENS = 64
# The queries of one program: in prefill, and in the vision tower.
QUERY_BLOCK_TOKENS = 64
VARLEN_BLOCK_TOKENS = 128
MAX_SPLITS = 64


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """A step's tables, as int32 tensors. The one-token sequences are the batch's first rows."""

    # The block tables of all sequences, end to end. `table` below is an offset into this.
    blocks: torch.Tensor
    # [n, 4] (length, table, first split, splits): a one-token sequence.
    decodes: torch.Tensor
    # [n, 4] (batch row, table, start, stop): a range of the positions that such a token attends to.
    splits: torch.Tensor
    # [n, 4] (batch row, table, position, tokens): consecutive tokens of a longer sequence.
    query_blocks: torch.Tensor


@dataclass
class AttentionTables:
    """`AttentionMetadata` on the host, flat."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    decodes: list[int] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    query_blocks: list[int] = field(default_factory=list)

    def to(self, device: torch.device) -> AttentionMetadata:
        blocks, *tables = (
            torch.tensor(values, dtype=torch.int32, device=device)
            for values in (self.blocks, self.decodes, self.splits, self.query_blocks)
        )
        return AttentionMetadata(blocks, *(table.view(-1, 4) for table in tables))


def decode_wave(device: torch.device, kv_heads: int, head_size: int) -> int:
    """How many KV splits the device runs at once. Shared memory limits those of large heads."""
    return max(1, gpus.multiprocessors(device) * (4 if head_size <= 128 else 3) // kv_heads)


def most_splits(decodes: int, wave: int) -> int:
    return min(decodes * MAX_SPLITS, decodes + 2 * wave)


def most_query_blocks(tokens: int, sequences: int) -> int:
    return tokens // QUERY_BLOCK_TOKENS + sequences


def plan_attention(
    sequences: Iterable[tuple[int, int, Sequence[int]]], wave: int
) -> AttentionTables:
    """Each sequence is (tokens cached, tokens new, block table), with the one-token ones first."""
    tables = AttentionTables()
    decodes: list[tuple[int, int, int]] = []
    query_blocks, row = [], 0
    for start, count, blocks in sequences:
        table, used = len(tables.blocks), -(-(start + count) // BLOCK_TOKENS)
        tables.blocks.extend(blocks[:used])
        if count == 1:
            assert row == len(decodes), "one-token sequences come first"
            decodes.append((start + 1, table, used))
        else:
            for done in range(0, count, QUERY_BLOCK_TOKENS):
                tokens = min(QUERY_BLOCK_TOKENS, count - done)
                query_blocks.append((row + done, table, start + done, tokens))
        row += count
    split_blocks = _split_blocks([used for _, _, used in decodes], wave)
    for row, (length, table, used) in enumerate(decodes):
        stride = -(-used // min(MAX_SPLITS, -(-used // split_blocks))) * BLOCK_TOKENS
        tables.decodes += (length, table, len(tables.splits) // 4, -(-length // stride))
        for start in range(0, length, stride):
            tables.splits += (row, table, start, min(start + stride, length))
    # The latest queries attend to the most keys, so their programs start first.
    for entry in sorted(query_blocks, key=lambda entry: -entry[2]):
        tables.query_blocks += entry
    return tables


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

    A row is (first query, queries, first key, end of the keys).
    """
    table: list[int] = []
    start = 0
    for length in lengths:
        stop = start + length
        for row in range(start, stop, VARLEN_BLOCK_TOKENS):
            table += (row, min(VARLEN_BLOCK_TOKENS, stop - row), start, stop)
        start = stop
    return table


def most_varlen_tiles(tokens: int, segments: int) -> int:
    return tokens // VARLEN_BLOCK_TOKENS + segments
