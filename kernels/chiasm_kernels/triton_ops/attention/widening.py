"""Copies the blocks of an FP8 cache that a step's prompts attend to, in the model's dtype.

Prefill reads each key many times, and converting it every time halves its speed on an H200.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.attention_metadata import BLOCK_TOKENS, AttentionMetadata
from chiasm_kernels.triton_ops.fp8_bytes import loadable, widen

# For one layer. It holds 32,768 tokens of Qwen3.5-9B, and twice as many of InternVL3-8B.
_COPY_BYTES = 128 << 20
_ELEMENTS_AT_ONCE = 4096


@triton.jit(do_not_specialize=["entries"])
def _widen(
    copy, numbers, copied, others, keys, values, blocks, query_blocks, entries, block_stride,
    ROOM: tl.constexpr, ELEMENTS: tl.constexpr, BLOCK: tl.constexpr, ENTRIES: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """The prompts' block tables are neighbours, so one range of `blocks` covers them."""
    every = tl.arange(0, ENTRIES)
    listed, entry = every < entries, query_blocks + 4 * every
    table, tokens = tl.load(entry + 1, listed, 0), tl.load(entry + 3, listed, 0)
    first = tl.min(tl.where(tokens > 0, table, 2**31 - 1))
    ends = table - first + tl.cdiv(tl.load(entry + 2, listed, 0) + tokens, BLOCK)
    fits = (tokens > 0) & (ends <= ROOM)
    if tl.program_id(0) == 0:
        for field in tl.static_range(4):
            value = tl.load(entry + field, listed, 0)
            moved = value - first if field == 1 else value
            tl.store(copied + 4 * every + field, tl.where(fits, moved, 0), listed)
            tl.store(others + 4 * every + field, tl.where(fits, 0, value), listed)
    STEPS: tl.constexpr = (ELEMENTS + STEP - 1) // STEP
    count = tl.max(tl.where(fits, ends, 0))
    for index in range(tl.program_id(0), count * STEPS, tl.num_programs(0)):
        number, within = index // STEPS, index % STEPS * STEP + tl.arange(0, STEP)
        source = tl.load(blocks + first + number).to(tl.int64) * block_stride + within
        target, inside = copy + 2 * number * ELEMENTS + within, within < ELEMENTS
        k, v = tl.load(keys + source, inside), tl.load(values + source, inside)
        tl.store(target, widen(k, copy.dtype.element_ty), inside)
        tl.store(target + ELEMENTS, widen(v, copy.dtype.element_ty), inside)
        tl.store(numbers + number, number)


def widen_context(
    keys: Tensor, values: Tensor, metadata: AttentionMetadata, dtype: torch.dtype
) -> tuple[tuple[Tensor, ...], Tensor]:
    """The copy's keys, values, block table and query blocks; then the query blocks left out."""
    elements, entries = keys[0].numel(), len(metadata.query_blocks)
    room = max(1, _COPY_BYTES // (2 * elements * dtype.itemsize))
    copy = keys.new_empty(room, 2, *keys.shape[1:], dtype=dtype)
    numbers = metadata.blocks.new_empty(room)
    copied, others = metadata.query_blocks.new_empty(2, entries, 4)
    _widen[(4 * gpus.multiprocessors(keys.device),)](
        copy, numbers, copied, others, loadable(keys), loadable(values), metadata.blocks,
        metadata.query_blocks, entries, keys.stride(0), room, elements, BLOCK_TOKENS,
        max(128, triton.next_power_of_2(entries)), _ELEMENTS_AT_ONCE,
    )  # fmt: skip
    return (*copy.unbind(1), numbers, copied), others
