"""Faster forms of some reference ops for a CPU, where call overhead rivals the arithmetic.

What all layers of a step share is computed once, and remembered by the identity of the step's
tensors. So those must be new objects in each step, as they are wherever no graph is captured.
"""

from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels import reference
from chiasm_kernels.attention_metadata import BLOCK_TOKENS, AttentionMetadata

# Query tokens in one call. A mask hides the later ones from the earlier, but saves no work.
_STRETCH_TOKENS = 256


def prepack(weight: Tensor) -> Tensor:
    """oneDNN would make its blocks at every call, and MKL takes a few tokens faster by columns."""
    if _mkl_is_faster(weight.dtype):
        return weight.T.contiguous().T
    prepacked: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
    return prepacked


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias) if _mkl_is_faster(x.dtype) else _onednn(x, weight, bias)


@lru_cache
def _mkl_is_faster(dtype: torch.dtype) -> bool:
    """`F.linear` gives float32 to MKL, which runs at half of oneDNN's speed on AMD's processors.

    On Intel's they match, and oneDNN's slow calls would add a third to the time per token.
    """
    info = Path("/proc/cpuinfo")
    return dtype == torch.float32 and info.exists() and "GenuineIntel" in info.read_text()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return reference.activate(linear(x, weight, bias), activation)


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    return reference.silu_mul(linear(x, weight))


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` may also be the embedding, so it is not prepacked, and MKL would be slow on it."""
    return _onednn(x, weight, None).float()


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    angles: Tensor,
    keys: Tensor,
    values: Tensor,
    qk_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    _, kv_heads, _, size = keys.shape
    heads, rows = qkv.shape[1] - 2 * kv_heads, _cache_rows(slots, kv_heads)
    if rows is None or qk_norm is not None:
        return reference.rope_and_store(qkv, positions, slots, angles, keys, values, qk_norm, eps)
    cos, sin = _rotation(positions, angles)
    qk, v = qkv.split_with_sizes((heads + kv_heads, kv_heads), 1)
    qk = qk.float()
    qk = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin).to(qkv.dtype)
    q, k = qk.split_with_sizes((heads, kv_heads), 1)
    keys.view(-1, size)[rows] = k
    values.view(-1, size)[rows] = v
    return q


@lru_cache(maxsize=1)
def _rotation(positions: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angles[positions, None].chunk(2, dim=-1)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


@lru_cache(maxsize=1)
def _cache_rows(slots: Tensor, kv_heads: int) -> Tensor | None:
    """[n, kv_heads] rows of a cache seen as [rows, head_size], unless a slot is padding."""
    if (slots < 0).any():
        return None
    column = slots.long()[:, None]
    pages = column // BLOCK_TOKENS * kv_heads + torch.arange(kv_heads)
    return pages * BLOCK_TOKENS + column % BLOCK_TOKENS


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    _, kv_heads, _, size = keys.shape
    for row, length, pages in _decodes(metadata, kv_heads):
        k, v = _gather(keys, pages, length), _gather(values, pages, length)
        # The query heads of a group act as the query tokens of one head.
        attended = F.scaled_dot_product_attention(q[row].view(1, kv_heads, -1, size), k, v)
        out[row] = attended.reshape(-1, size)


def prefill_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    for row, position, tokens, pages in _prefills(metadata, keys.shape[1]):
        k, v = (_gather(cache, pages, position + tokens) for cache in (keys, values))
        for start in range(0, tokens, _STRETCH_TOKENS):
            stop = min(start + _STRETCH_TOKENS, tokens)
            rows, seen = slice(row + start, row + stop), position + stop
            mask = q.new_zeros(stop - start, seen)
            mask[:, position + start :].fill_(-torch.inf).triu_(1)
            attended = F.scaled_dot_product_attention(
                q[None, rows].transpose(1, 2), k[:, :, :seen], v[:, :, :seen], mask, enable_gqa=True
            )
            out[rows] = attended[0].transpose(0, 1)


@lru_cache(maxsize=1)
def _decodes(metadata: AttentionMetadata, kv_heads: int) -> list[tuple[int, int, Tensor]]:
    """(row, length, pages) of each one-token sequence."""
    return [
        (row, length, _pages(metadata, table, length, kv_heads))
        for row, (length, table, _, _) in enumerate(metadata.decodes.tolist())
        if length
    ]


@lru_cache(maxsize=1)
def _prefills(metadata: AttentionMetadata, kv_heads: int) -> list[tuple[int, int, int, Tensor]]:
    """(row, position, tokens, pages) of each longer sequence, whose tiles are joined again."""
    joined: dict[int, list[int]] = {}
    for row, table, position, tokens in sorted(metadata.tiles.tolist()):
        if tokens:
            joined.setdefault(table, [row, position, 0])[2] += tokens
    return [
        (row, position, tokens, _pages(metadata, table, position + tokens, kv_heads))
        for table, (row, position, tokens) in joined.items()
    ]


def _pages(metadata: AttentionMetadata, table: int, length: int, kv_heads: int) -> Tensor:
    blocks = metadata.blocks[table : table + -(-length // BLOCK_TOKENS)].long()
    return (blocks * kv_heads + torch.arange(kv_heads)[:, None]).flatten()


def _gather(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """[1, kv_heads, length, head_size]. Slots past `length` may hold NaN, so they are cut off."""
    _, kv_heads, _, size = cache.shape
    gathered = cache.view(-1, BLOCK_TOKENS * size).index_select(0, pages)
    return gathered.view(1, kv_heads, -1, size).narrow(2, 0, length)
