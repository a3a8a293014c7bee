"""Tells the attention kernels where each sequence's keys and values are.

A layer's keys (and its values) are one tensor [blocks, kv_heads, BLOCK_TOKENS, head_size]. The
work is cut up on the host, into tables of 4 ints a row. A row of zeros does nothing, so a kernel's
grid can be fixed in a CUDA graph while the batch changes.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

BLOCK_TOKENS = 64
PREFILL_TILE_TOKENS = 64
MAX_SPLITS = 64
# Of decode attention, this many run at once: four on each of an H200's multiprocessors.
_DECODE_PROGRAMS = 528


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """int32 tensors. The one-token sequences are the batch's first rows, in order."""

    # The block tables of all sequences, end to end. `table` below is an offset into this.
    blocks: torch.Tensor
    # [n, 4] (length, table, first split, splits): a one-token sequence.
    decodes: torch.Tensor
    # [n, 4] (row, table, start, stop): a stretch of the positions that one such token attends to.
    splits: torch.Tensor
    # [n, 4] (row, table, position, tokens): consecutive tokens of a longer sequence.
    tiles: torch.Tensor


@dataclass
class AttentionTables:
    """`AttentionMetadata` on the host, flat."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    decodes: list[int] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    tiles: list[int] = field(default_factory=list)

    def to(self, device: torch.device) -> AttentionMetadata:
        blocks, *tables = (
            torch.tensor(values, dtype=torch.int32, device=device)
            for values in (self.blocks, self.decodes, self.splits, self.tiles)
        )
        return AttentionMetadata(blocks, *(table.view(-1, 4) for table in tables))


def most_splits(decodes: int, kv_heads: int) -> int:
    return min(decodes * MAX_SPLITS, decodes + 2 * _wave(kv_heads))


def most_tiles(tokens: int, sequences: int) -> int:
    return tokens // PREFILL_TILE_TOKENS + sequences


def plan_attention(
    sequences: Iterable[tuple[int, int, Sequence[int]]], kv_heads: int
) -> AttentionTables:
    """Each sequence is (tokens cached, tokens new, block table), with the one-token ones first."""
    tables = AttentionTables()
    decodes: list[tuple[int, int, int]] = []
    tiles, row = [], 0
    for start, count, blocks in sequences:
        table, used = len(tables.blocks), -(-(start + count) // BLOCK_TOKENS)
        tables.blocks.extend(blocks[:used])
        if count == 1:
            assert row == len(decodes), "one-token sequences come first"
            decodes.append((start + 1, table, used))
        else:
            for done in range(0, count, PREFILL_TILE_TOKENS):
                tokens = min(PREFILL_TILE_TOKENS, count - done)
                tiles.append((row + done, table, start + done, tokens))
        row += count

    split_blocks = _split_blocks([used for _, _, used in decodes], _wave(kv_heads))
    for row, (length, table, used) in enumerate(decodes):
        stride = -(-used // min(MAX_SPLITS, -(-used // split_blocks))) * BLOCK_TOKENS
        tables.decodes += (length, table, len(tables.splits) // 4, -(-length // stride))
        for start in range(0, length, stride):
            tables.splits += (row, table, start, min(start + stride, length))
    # The latest tiles attend to the most, so they start first.
    for tile in sorted(tiles, key=lambda tile: -tile[2]):
        tables.tiles += tile
    return tables


def _split_blocks(lengths: list[int], wave: int) -> int:
    """The most blocks in a split. One limit for all keeps a long sequence from ending last.

    A few splits more than a wave would run after all the rest, so they may grow by half to fit.
    """

    def splits(size: int) -> int:
        return sum(-(-length // size) for length in lengths)

    for room in (wave, 2 * wave):
        even = -(-sum(lengths) // room)
        sizes = range(even, even + even // 2 + 1)
        if splits(sizes[-1]) <= room:
            return sizes[bisect_left(sizes, -room, key=lambda size: -splits(size))]
    return even


def _wave(kv_heads: int) -> int:
    """How many splits run at once."""
    return max(1, _DECODE_PROGRAMS // kv_heads)
