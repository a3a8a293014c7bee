"""Offsets into the KV cache past 2^31 elements."""

import pytest
import torch

from chiasm_kernels import BLOCK_TOKENS, reference, triton_ops
from chiasm_kernels.attention_metadata import plan_attention
from chiasm_kernels.probes import disagreement

pytestmark = pytest.mark.gpu


def test_kernels_reach_the_end_of_a_huge_cache():
    heads, kv_heads, size, tokens = 8, 4, 128, 150
    blocks = 2**31 // (kv_heads * BLOCK_TOKENS * size) + 1000
    table = [blocks - 1, 5, blocks - 900]
    like = {"device": "cuda", "dtype": torch.bfloat16}
    keys, values = torch.empty(2, blocks, kv_heads, BLOCK_TOKENS, size, **like)
    assert (blocks - 900) * keys[0].numel() > 2**31
    qkv = torch.randn(tokens, heads + 2 * kv_heads, size, **like)
    positions = torch.arange(tokens, dtype=torch.int32, device="cuda")
    slots = torch.tensor(table, dtype=torch.int32, device="cuda")[positions // BLOCK_TOKENS]
    slots = slots * BLOCK_TOKENS + positions % BLOCK_TOKENS
    angles = torch.rand(tokens, size, device="cuda")
    metadata = plan_attention(
        [(tokens - 1, 1, table, True), (1, tokens - 1, table, False)], wave=132
    )

    results = []
    for ops in (triton_ops, reference):
        for cache in (keys, values):
            cache.fill_(torch.nan)
        q = ops.rope_and_store(qkv.clone(), positions, slots, angles, keys, values)
        out = torch.full((tokens, heads, size), torch.nan, **like)
        ops.decode_attention(q, keys, values, metadata.to(q.device), out)
        ops.prefill_attention(q, keys, values, metadata.to(q.device), out)
        results.append([out[:1], out[1:], keys[table[0]].clone(), values[table[0]].clone()])
    assert disagreement(*results, torch.bfloat16) is None
