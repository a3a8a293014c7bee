"""A step as one int32 array: rank 0 sends it to the others, and each copies it to its device."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels import BLOCK_TOKENS, AttentionMetadata
from chiasm_kernels.attention_metadata import most_splits, most_tiles, plan_attention
from chiasm_llm.scheduling.budget import Budget
from chiasm_llm.scheduling.step import Step

# The id of a position whose embedding is zero on every rank: padding, or an image's row.
NO_TOKEN = 2**31 - 1
_HEADER_INTS = 8


class Shape(NamedTuple):
    """The rows of each table, padding included."""

    tokens: int
    chunks: int
    decodes: int
    splits: int
    tiles: int

    def offsets(self) -> list[int]:
        """Where tokens, positions, slots, last rows, decodes, splits, tiles and blocks begin."""
        sizes = [self.tokens] * 3 + [self.chunks, 4 * self.decodes, 4 * self.splits, 4 * self.tiles]
        offsets = [_HEADER_INTS]
        for size in sizes:
            # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
            offsets.append(offsets[-1] + -(-size // 4) * 4)
        return offsets


class Header(NamedTuple):
    shape: Shape
    # Without padding.
    chunks: int
    # The array ends with this many copy targets, then as many sources.
    copies: int

    @classmethod
    def of(cls, plan: Tensor) -> "Header":
        *shape, chunks, copies, _ = plan[:_HEADER_INTS].tolist()
        return cls(Shape(*shape), chunks, copies)


@dataclass(frozen=True)
class Inputs:
    """Views of a plan on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    # The row of each chunk's last token.
    last_rows: Tensor
    metadata: AttentionMetadata

    @classmethod
    def of(cls, plan: Tensor, shape: Shape) -> "Inputs":
        _, *tables, blocks = plan.tensor_split(shape.offsets())
        tokens, positions, slots = (table[: shape.tokens] for table in tables[:3])
        metadata = AttentionMetadata(blocks, *(table.view(-1, 4) for table in tables[4:]))
        return cls(tokens, positions, slots, tables[3][: shape.chunks], metadata)


class Packer:
    """With `bucketed`, pads each step to one of the few shapes that have a CUDA graph."""

    def __init__(self, budget: Budget, kv_heads: int, *, bucketed: bool) -> None:
        self._budget = budget
        self._kv_heads = kv_heads
        self._bucketed = bucketed
        self.chunk_buckets = _buckets(budget.requests, [1, 2, 4, 8, 16, 24], {32: 16, 256: 64})
        self._token_buckets = _buckets(budget.tokens, [16, 32, 48], {64: 64, 512: 128})

    def shapes(self) -> list[Shape]:
        """Every bucketed shape, the largest first."""
        mixed = map(self._mixed_shape, self._token_buckets)
        return sorted([*mixed, *map(self._decode_shape, self.chunk_buckets)], reverse=True)

    def capacity(self, max_model_len: int) -> int:
        """The length of the longest plan."""
        blocks = self._budget.requests * (max_model_len // BLOCK_TOKENS + 3)
        return max(shape.offsets()[-1] for shape in self.shapes()) + blocks

    def logit_rows(self, chunks: int) -> int:
        return _round_up(chunks, self.chunk_buckets) if self._bucketed else chunks

    def blank(self, shape: Shape) -> Tensor:
        """A plan that is all padding."""
        return torch.from_numpy(_blank(Header(shape, shape.chunks, 0), 0))

    def pack(self, step: Step) -> Tensor:
        chunks = step.chunks
        tables = plan_attention(((c.start, c.count, c.blocks) for c in chunks), self._kv_heads)
        tokens, positions, slots, last_rows = array("i"), array("i"), array("i"), array("i")
        for chunk in chunks:
            position, stop = chunk.start, chunk.start + chunk.count
            tokens += chunk.tokens
            positions.extend(range(chunk.rope_offset + position, chunk.rope_offset + stop))
            while position < stop:
                block, offset = divmod(position, BLOCK_TOKENS)
                slot, run = chunk.blocks[block] * BLOCK_TOKENS + offset, BLOCK_TOKENS - offset
                slots.extend(range(slot, slot + min(run, stop - position)))
                position += run
            last_rows.append(len(tokens) - 1)

        if not self._bucketed:
            sizes = (len(table) // 4 for table in (tables.decodes, tables.splits, tables.tiles))
            shape = Shape(len(tokens), len(chunks), *sizes)
        elif tables.tiles:
            shape = self._mixed_shape(_round_up(len(tokens), self._token_buckets))
        else:
            shape = self._decode_shape(_round_up(len(tokens), self.chunk_buckets))
        tail = tables.blocks + array("i", [*step.copies, *step.copies.values()])
        plan = _blank(Header(shape, len(chunks), len(step.copies)), len(tail))
        parts = (
            tokens,
            positions,
            slots,
            last_rows,
            tables.decodes,
            tables.splits,
            tables.tiles,
            tail,
        )
        offsets = shape.offsets()
        for offset, part in zip(offsets, parts, strict=True):
            plan[offset : offset + len(part)] = part
        for features in step.features:
            start = offsets[0] + features.row
            plan[start : start + features.count] = NO_TOKEN
        return torch.from_numpy(plan)

    def _decode_shape(self, tokens: int) -> Shape:
        return Shape(tokens, tokens, tokens, most_splits(tokens, self._kv_heads), 0)

    def _mixed_shape(self, tokens: int) -> Shape:
        chunks = _round_up(min(tokens, self._budget.requests), self.chunk_buckets)
        tiles = most_tiles(tokens, min(self._budget.prefills, tokens // 2))
        return Shape(tokens, chunks, chunks, most_splits(chunks, self._kv_heads), tiles)


def _blank(header: Header, tail: int) -> np.ndarray:
    tokens, positions, slots, last_rows, *_, end = header.shape.offsets()
    plan = np.zeros(end + tail, np.int32)
    plan[:tokens] = [*header.shape, header.chunks, header.copies, 0]
    plan[tokens:positions] = NO_TOKEN
    plan[slots:last_rows] = -1
    return plan


def _buckets(largest: int, small: list[int], stride_from: dict[int, int]) -> list[int]:
    sizes = [*small, min(stride_from)]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + max(v for k, v in stride_from.items() if k <= sizes[-1]))
    return [size for size in sizes if size < largest] + [largest]


def _round_up(size: int, buckets: list[int]) -> int:
    return buckets[bisect_left(buckets, size)]
