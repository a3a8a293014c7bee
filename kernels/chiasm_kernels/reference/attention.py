"""Rotary embeddings and attention, for the decoder and the vision tower."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from chiasm_kernels.attention_metadata import BLOCK_TOKENS, AttentionMetadata
from chiasm_kernels.quantized import FP8_MAX
from chiasm_kernels.reference.pointwise import rms_norm

_ATTENTION_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    angles: Tensor,
    keys: Tensor,
    values: Tensor,
    qk_norm: Tensor | None = None,
    eps: float = 0.0,
    axes: Tensor | None = None,
) -> Tensor:
    """Rotates queries and keys, writes keys and values to the cache, and returns the queries.

    `qkv` is [n, heads + 2 * kv_heads, head_size], and may be overwritten. A row of `angles` holds
    one position's cosines, then its sines; channels beyond its width are not rotated. A slot is
    block * BLOCK_TOKENS + offset, or -1 for padding. `qk_norm` [2, head_size] weighs an RMSNorm of
    each query head and key head before the rotation. For M-RoPE, `positions` is [n, 3], and `axes`
    says which of the three turns each frequency.
    """
    kv_heads = keys.shape[1]
    heads = qkv.shape[1] - 2 * kv_heads
    qk = qkv[:, : heads + kv_heads].float()
    if qk_norm is not None:
        qk = rms_norm(qk, eps)
        qk[:, :heads] *= qk_norm[0]
        qk[:, heads:] *= qk_norm[1]
    rows = (
        angles[positions] if axes is None else angles.gather(0, positions[:, axes.repeat(2)].long())
    )
    qk = _rotate(qk, rows).to(qkv.dtype)
    real = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[real] // BLOCK_TOKENS, slots[real] % BLOCK_TOKENS
    keys[block, :, offset] = for_cache(qk[real, heads:], keys)
    values[block, :, offset] = for_cache(qkv[real, heads + kv_heads :], values)
    return qk[:, :heads]


def for_cache(x: Tensor, cache: Tensor) -> Tensor:
    """An FP8 cache has no scales: a value beyond its range becomes the largest that it holds."""
    return x if cache.dtype == x.dtype else x.clamp(-FP8_MAX, FP8_MAX).to(cache.dtype)


def rotate_heads(qkv: Tensor, angles: Tensor) -> None:
    """Rotates the queries and keys of `qkv` [n, 3, heads, head_size] in place."""
    qk = qkv[:, :2].flatten(1, 2)
    qk.copy_(_rotate(qk.float(), angles))


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second, rest = x.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    """Fills the rows of `out` [n, heads, head_size] that belong to decoding tokens."""
    for row, (length, table, _, _) in enumerate(metadata.decodes.tolist()):
        if length:
            k, v = (_gather(cache, metadata, table, length).to(q.dtype) for cache in (keys, values))
            # The query heads of a group act as the query tokens of one head.
            grouped = q[row].reshape(1, keys.shape[1], -1, q.shape[-1])
            out[row] = F.scaled_dot_product_attention(grouped, k, v).reshape(out.shape[1:])


def prefill_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    """Fills the other sequences' rows. A token attends to all cached ones up to itself."""
    for row, table, position, tokens in metadata.query_blocks.tolist():
        if tokens:
            length = position + tokens
            k, v = (_gather(cache, metadata, table, length).to(q.dtype) for cache in (keys, values))
            mask = torch.ones(tokens, length, dtype=torch.bool, device=q.device).tril_(position)
            queries = q[None, row : row + tokens].transpose(1, 2)
            attended = F.scaled_dot_product_attention(queries, k, v, mask, enable_gqa=True)
            out[row : row + tokens] = attended[0].transpose(0, 1)


def tile_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[tiles, tokens, heads, head_size] to [tiles * tokens, width]. A token sees its whole tile."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(_ATTENTION_BACKENDS, set_priority=True):
        attended = F.scaled_dot_product_attention(q, k, v)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """[n, heads, head_size] to [n, width], by a table like `plan_varlen`'s. Other rows become 0."""
    out = q.new_zeros(len(q), q[0].numel())
    entries = (entry for entry in table.tolist() if entry[1])
    for (start, stop), same_keys in itertools.groupby(entries, lambda entry: entry[2:]):
        rows = [row for first, count, *_ in same_keys for row in range(first, first + count)]
        queries, keys, values = (
            x[None].transpose(1, 2) for x in (q[rows], k[start:stop], v[start:stop])
        )
        # Not cuDNN, which would plan each new length.
        with sdpa_kernel(_ATTENTION_BACKENDS[1:]):
            out[rows] = (
                F.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1).flatten(1)
            )
    return out


def _gather(cache: Tensor, metadata: AttentionMetadata, table: int, length: int) -> Tensor:
    return gather_blocks(cache, metadata.blocks[table : table + -(-length // BLOCK_TOKENS)], length)


def gather_blocks(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """[1, kv_heads, length, head_size]. Slots past `length` may hold NaN, so they are cut off."""
    # Not `index_select`, which would first make the whole strided cache contiguous.
    heads = torch.arange(cache.shape[1], device=cache.device)
    return cache[blocks, heads[:, None]].flatten(1, 2)[None, :, :length]
