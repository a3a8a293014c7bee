"""A step as one int32 array: rank 0 sends it to the others, and each copies it to its device."""

import functools
from array import array
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels import BLOCK_TOKENS, AttentionMetadata
from chiasm_kernels.attention_metadata import most_query_blocks, most_splits, plan_attention
from chiasm_kernels.recurrent import (
    CHUNK_TOKENS,
    Decoding,
    Save,
    StateMetadata,
    StateTables,
    StateWork,
    plan_states,
)
from chiasm_llm.scheduling.budget import Budget
from chiasm_llm.scheduling.step import Chunk, Step

# The id of a position whose embedding is zero on every rank: padding, or an image's row.
NO_TOKEN = 2**31 - 1
_NO_DRAFTS = Decoding()


class Shape(NamedTuple):
    """The sizes of a step's tables, padding included. A CUDA graph is captured for one shape."""

    tokens: int
    # 3 under M-RoPE, else 1.
    position_axes: int
    logit_rows: int
    # The rows of the tables of `AttentionMetadata`, and then of `StateMetadata`.
    decodes: int
    splits: int
    query_blocks: int
    state_decodes: int = 0
    state_drafts: int = 0
    state_sequences: int = 0
    state_segments: int = 0
    state_chunks: int = 0
    # The tokens once more, if there are LoRA adapters.
    adapter_ids: int = 0
    # As in `AttentionMetadata`: 1 if a decoding chunk may have several tokens.
    has_runs: int = 0


_HEADER_INTS = len(Shape._fields) + 5


@functools.lru_cache(256)
def _offsets(shape: Shape) -> list[int]:
    """Where tokens, positions, slots, last rows, each table, adapters and the rest begin."""
    tokens, axes, logit_rows, *tables, adapter_ids, _ = shape
    sizes = [_HEADER_INTS, tokens, tokens * axes, tokens, logit_rows]
    sizes += [*(4 * rows for rows in tables), adapter_ids]
    # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
    return list(accumulate(size + -size % 4 for size in sizes))


class StepHeader(NamedTuple):
    """The start of a plan, which every rank reads on the host."""

    shape: Shape
    # Without padding.
    tokens: int
    logit_rows: int
    # The array ends with the block numbers, the scored rows, the copies' targets and their sources.
    scored: int
    copies: int
    mtp_only: int = 0

    @classmethod
    def of(cls, plan: Tensor) -> "StepHeader":
        values, cut = plan[:_HEADER_INTS].tolist(), len(Shape._fields)
        return cls(Shape(*values[:cut]), *values[cut:])


@dataclass(frozen=True)
class Inputs:
    """Views of a plan on the device."""

    tokens: Tensor
    # [tokens], or [tokens, 3] under M-RoPE.
    positions: Tensor
    slots: Tensor
    # The batch row for each row of logits: each chunk's last known token, and its draft.
    last_rows: Tensor
    attention: AttentionMetadata
    states: StateMetadata
    # Each token's adapter. Empty if there are none.
    adapter_ids: Tensor

    @classmethod
    def of(cls, plan: Tensor, shape: Shape) -> "Inputs":
        parts = plan.tensor_split(_offsets(shape))
        _, tokens, positions, slots, last_rows, *flat, adapter_ids, blocks = parts
        decodes, splits, query_blocks, *states = (table.view(-1, 4) for table in flat)
        return cls(
            tokens[: shape.tokens],
            positions[: shape.tokens * shape.position_axes].view(shape.tokens, -1).squeeze(1),
            slots[: shape.tokens],
            last_rows[: shape.logit_rows],
            AttentionMetadata(blocks, decodes, splits, query_blocks, bool(shape.has_runs)),
            StateMetadata(blocks, *states),
            adapter_ids[: shape.adapter_ids],
        )


class Packer:
    """Writes steps as plans. With `bucketed`, each is padded to a shape that has a CUDA graph."""

    def __init__(
        self,
        budget: Budget,
        *,
        wave: int | None,
        mrope: bool,
        state_blocks: int,
        log_blocks: int,
        bucketed: bool,
        adapters: bool,
    ) -> None:
        self.state_blocks = state_blocks
        self.log_blocks = log_blocks
        self._budget = budget
        self._wave = wave
        self._axes = 3 if mrope else 1
        self._bucketed = bucketed
        self._adapters = adapters
        self.row_buckets = _buckets(budget.decode_rows, [1, 2, 4, 8, 16, 24], {32: 16, 256: 64})
        # Fewer, since each costs a CUDA graph. All of them are row buckets too.
        self._run_buckets = _buckets(budget.decode_rows, [4, 16, 32], {64: 64})
        self._token_buckets = _buckets(budget.tokens, [16, 32, 48], {64: 64, 512: 128})

    def shapes(self) -> list[Shape]:
        """Every bucketed shape, the largest first."""
        mixed = map(self._mixed_shape, self._token_buckets)
        most = _round_up(self._budget.requests, self.row_buckets)
        shapes = [*mixed, *(self._decode_shape(rows) for rows in self.row_buckets if rows <= most)]
        if self._budget.run_rows:
            shapes += (self._decode_shape(rows, has_runs=True) for rows in self._run_buckets)
        return sorted(map(self._with_adapters, shapes), reverse=True)

    def capacity(self, max_model_len: int) -> int:
        """The length of the longest plan."""
        requests = self._budget.requests
        blocks = requests * (max_model_len // BLOCK_TOKENS + 3)
        states = (2 * requests + self._budget.snapshots) * self.state_blocks
        tail = blocks + states + requests * self.log_blocks + self._budget.tokens
        return max(_offsets(shape)[-1] for shape in self.shapes()) + tail

    def padded(self, logit_rows: int) -> int:
        return _round_up(logit_rows, self.row_buckets) if self._bucketed else logit_rows

    def blank(self, shape: Shape) -> Tensor:
        """A plan that is all padding."""
        return torch.from_numpy(_blank(StepHeader(shape, shape.tokens, shape.logit_rows, 0, 0), 0))

    def pack(self, step: Step) -> Tensor:
        chunks = step.chunks
        attention = plan_attention(
            ((c.start, c.count, c.blocks, c.decoding) for c in chunks), self._wave
        )
        states = StateTables(attention.blocks)
        if self.state_blocks and not step.mtp_only:
            states = plan_states(map(_state_work, chunks), attention.blocks)
        tables = [attention.decodes, attention.splits, attention.query_blocks]
        tables += [states.decodes, states.drafts, states.sequences, states.segments, states.chunks]
        tokens, positions, slots, last_rows = array("i"), array("i"), array("i"), array("i")
        for chunk in chunks:
            position, stop = chunk.start, chunk.start + chunk.count
            tokens += chunk.tokens
            positions.extend(self._positions(chunk))
            while position < stop:
                block, offset = divmod(position, BLOCK_TOKENS)
                slot, run = chunk.blocks[block] * BLOCK_TOKENS + offset, BLOCK_TOKENS - offset
                slots.extend(range(slot, slot + min(run, stop - position)))
                position += run
            if chunk.draft:
                last_rows.extend(range(len(tokens) - 1 - chunk.drafted, len(tokens) - 1))
            last_rows.append(len(tokens) - 1)
        if not self._bucketed:
            shape = Shape(len(tokens), self._axes, len(last_rows), *(len(t) // 4 for t in tables))
            shape = shape._replace(has_runs=attention.has_runs)
        elif attention.query_blocks:
            shape = self._mixed_shape(_round_up(len(tokens), self._token_buckets))
        elif len(tokens) > len(chunks):
            shape = self._decode_shape(_round_up(len(tokens), self._run_buckets), has_runs=True)
        else:
            shape = self._decode_shape(_round_up(len(tokens), self.row_buckets))
        shape, adapter_ids = self._with_adapters(shape), array("i")
        for chunk in chunks if self._adapters else ():
            adapter_ids += array("i", [chunk.sequence.adapter]) * chunk.count

        rest = [*step.scored_rows, *step.copies, *step.copies.values()]
        tail = attention.blocks + array("i", rest)
        header = StepHeader(
            shape,
            len(tokens),
            len(last_rows),
            len(step.scored_rows),
            len(step.copies),
            step.mtp_only,
        )
        plan, offsets = _blank(header, len(tail)), _offsets(shape)
        parts = tokens, positions, slots, last_rows, *tables, adapter_ids, tail
        for offset, part in zip(offsets, parts, strict=True):
            plan[offset : offset + len(part)] = part
        for features in step.features:
            start = offsets[0] + features.row
            plan[start : start + features.count] = NO_TOKEN
        return torch.from_numpy(plan)

    def _positions(self, chunk: Chunk) -> "range | array[int]":
        first = chunk.rope_offset + chunk.start
        if self._axes == 1:
            return range(first, first + chunk.count)
        if chunk.positions is not None:
            return chunk.positions
        if chunk.count == 1:
            return array("i", (first,) * 3)
        return array("i", np.arange(first, first + chunk.count, dtype=np.int32).repeat(3).tobytes())

    def _with_adapters(self, shape: Shape) -> Shape:
        return shape._replace(adapter_ids=shape.tokens) if self._adapters else shape

    def _decode_shape(self, tokens: int, *, has_runs: bool = False) -> Shape:
        splits = most_splits(tokens, self._wave)
        states = min(tokens, self._budget.requests) if self.state_blocks else 0
        return Shape(
            tokens, self._axes, tokens, tokens, splits, 0, states, states, has_runs=has_runs
        )

    def _mixed_shape(self, tokens: int) -> Shape:
        rows = _round_up(min(tokens, self._budget.decode_rows), self.row_buckets)
        prefills = min(self._budget.prefills, tokens)
        attention = rows, most_splits(rows, self._wave), most_query_blocks(tokens, prefills)
        has_runs = self._budget.run_rows > 0
        if not self.state_blocks:
            return Shape(tokens, self._axes, rows, *attention, has_runs=has_runs)
        decodes = min(rows, self._budget.requests)
        segments = prefills + min(self._budget.snapshots, tokens)
        states = decodes, decodes, prefills, segments, tokens // CHUNK_TOKENS + segments
        return Shape(tokens, self._axes, rows, *attention, *states, has_runs=has_runs)


def _state_work(chunk: Chunk) -> StateWork:
    plan = chunk.state
    assert plan
    if plan.log:
        decoding = Decoding(chunk.drafted, plan.replayed, plan.log)
        return plan.source, [(chunk.count - decoding.drafted, plan.target)], decoding
    if chunk.decoding:
        return plan.source, [(chunk.count, plan.target)], _NO_DRAFTS
    saves: list[Save] = [(length - chunk.start, blocks) for length, blocks in plan.snapshots]
    return plan.source, [*saves, (chunk.count, plan.target)], None


def _blank(header: StepHeader, tail: int) -> np.ndarray:
    tokens, positions, slots, last_rows, *_, end = _offsets(header.shape)
    plan = np.zeros(end + tail, np.int32)
    plan[:_HEADER_INTS] = [*header.shape, *header[1:]]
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
