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
from chiasm_kernels.recurrent import CHUNK_TOKENS, DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.reference.attention import for_cache, gather_blocks
from chiasm_kernels.reference.delta_net import delta_rule

# SDPA computes masked scores too, so a long causal prefill goes in several calls.
_QUERIES_AT_ONCE = 256


def prepack(weight: Tensor) -> Tensor:
    """Lays a matrix out once, as oneDNN would at every call, or by columns as suits MKL."""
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
    return dtype == torch.float32 and "GenuineIntel" in Path("/proc/cpuinfo").read_text()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A private operator: torch has no public way to keep a weight prepacked."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return reference.activate(linear(x, weight, bias), activation)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return reference.silu_mul(linear(x, weight, bias))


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
    axes: Tensor | None = None,
) -> Tensor:
    _, kv_heads, _, size = keys.shape
    heads, places = qkv.shape[1] - 2 * kv_heads, _cache_places(slots)
    if places is None or qk_norm is not None or axes is not None or angles.shape[1] < size:
        return reference.rope_and_store(
            qkv, positions, slots, angles, keys, values, qk_norm, eps, axes
        )
    cos, sin = _rotation(positions, angles)
    qk, v = qkv.split_with_sizes((heads + kv_heads, kv_heads), 1)
    qk = qk.float()
    qk = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin).to(qkv.dtype)
    q, k = qk.split_with_sizes((heads, kv_heads), 1)
    keys[places], values[places] = for_cache(k, keys), for_cache(v, values)
    return q


@lru_cache(maxsize=1)
def _rotation(positions: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angles[positions, None].chunk(2, dim=-1)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


@lru_cache(maxsize=1)
def _cache_places(slots: Tensor) -> tuple[Tensor, slice, Tensor] | None:
    """Indexes a cache at these slots. None if one of them is padding."""
    if (slots < 0).any():
        return None
    return slots.long() // BLOCK_TOKENS, slice(None), slots.long() % BLOCK_TOKENS


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    _, kv_heads, _, size = keys.shape
    for row, length, blocks in _decodes(metadata):
        k, v = (gather_blocks(cache, blocks, length).to(q.dtype) for cache in (keys, values))
        # The query heads of a group act as the query tokens of one head.
        attended = F.scaled_dot_product_attention(q[row].view(1, kv_heads, -1, size), k, v)
        out[row] = attended.reshape(-1, size)


def prefill_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    for row, position, tokens, blocks in _prefills(metadata):
        k, v = (gather_blocks(x, blocks, position + tokens).to(q.dtype) for x in (keys, values))
        for start in range(0, tokens, _QUERIES_AT_ONCE):
            stop = min(start + _QUERIES_AT_ONCE, tokens)
            rows, seen = slice(row + start, row + stop), position + stop
            mask = q.new_zeros(stop - start, seen)
            mask[:, position + start :].fill_(-torch.inf).triu_(1)
            attended = F.scaled_dot_product_attention(
                q[None, rows].transpose(1, 2), k[:, :, :seen], v[:, :, :seen], mask, enable_gqa=True
            )
            out[rows] = attended[0].transpose(0, 1)


@lru_cache(maxsize=1)
def _decodes(metadata: AttentionMetadata) -> list[tuple[int, int, Tensor]]:
    """(row, length, blocks) of each decoding token."""
    return [
        (row, length, _block_table(metadata, table, length))
        for row, (length, table, _, _) in enumerate(metadata.decodes.tolist())
        if length
    ]


@lru_cache(maxsize=1)
def _prefills(metadata: AttentionMetadata) -> list[tuple[int, int, int, Tensor]]:
    """(row, position, tokens, blocks) of each prompt, with its query blocks joined."""
    joined: dict[int, list[int]] = {}
    for row, table, position, tokens in sorted(metadata.query_blocks.tolist()):
        if tokens:
            joined.setdefault(table, [row, position, 0])[2] += tokens
    return [
        (row, position, tokens, _block_table(metadata, table, position + tokens))
        for table, (row, position, tokens) in joined.items()
    ]


def _block_table(metadata: AttentionMetadata, table: int, length: int) -> Tensor:
    return metadata.blocks[table : table + -(-length // BLOCK_TOKENS)].long()


def deltanet(
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    metadata: StateMetadata,
) -> Tensor:
    return reference.deltanet(qkvz, gates, weights, cache, metadata, _chunked_delta_rule)


def _chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor, state: Tensor
) -> Tensor:
    """A chunk's updates depend on each other through one triangular system."""
    if v.shape[1] <= 1:
        return delta_rule(q, k, v, beta, decay, state)
    results = []
    chunks = (x.split(CHUNK_TOKENS, 1) for x in (q, k, v, beta[..., None], decay[..., None]))
    for queries, keys, values, strengths, decays in zip(*chunks, strict=True):
        total = decays.cumsum(1)
        between, since_start = (total - total.mT).clamp_(max=0).exp_().tril_(), total.exp()
        updates = torch.linalg.solve_triangular(
            strengths * between * (keys @ keys.mT),
            strengths * (values - since_start * (keys @ state)),
            upper=False,
            unitriangular=True,
        )
        results.append(since_start * (queries @ state) + (between * (queries @ keys.mT)) @ updates)
        state.mul_(since_start[:, -1:]).baddbmm_((keys * between[:, -1:].mT).mT, updates)
    return torch.cat(results, 1)
