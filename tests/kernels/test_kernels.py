"""Each Triton kernel against its reference op, on a GPU or else in the interpreter."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

from chiasm_kernels import BLOCK_TOKENS, Probes, reference, triton_ops
from chiasm_kernels.attention_metadata import (
    MAX_RUN_SPLITS,
    most_query_blocks,
    most_splits,
    plan_attention,
)
from chiasm_kernels.experts import ExpertWeights
from chiasm_kernels.probes import disagreement
from chiasm_kernels.quantized import Fp8Weight, like
from chiasm_kernels.selection import OPERATIONS, check_kernel
from chiasm_kernels.triton_ops import gated
from chiasm_kernels.triton_ops.attention import widening
from chiasm_kernels.triton_ops.tower_attention import attend_after_class_token
from tests.support.pictures import picture

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter computes with NumPy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
ATTENTION = ["decode_attention", "prefill_attention", "rope_and_store"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on masked lanes


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", sorted(set(OPERATIONS) - {"w8a8_linear"}))
def test_kernel_equals_its_reference(name, dtype):
    assert check_kernel(name, Probes(DEVICE, dtype)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hidden", [320, 6144, 18944])
def test_fp8_equals_its_reference(dtype, hidden):
    assert check_kernel("w8a8_linear", Probes(DEVICE, dtype, hidden)) is None


@pytest.mark.parametrize(
    "heads, kv_heads, head_size", [(7, 1, 128), (2, 2, 96), (18, 1, 32), (4, 2, 256)]
)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_with_other_heads(name, heads, kv_heads, head_size):
    probes = Probes(DEVICE, torch.float16, heads=heads, kv_heads=kv_heads, head_size=head_size)
    assert check_kernel(name, probes) is None


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_with_an_fp8_cache(name, dtype):
    assert check_kernel(name, Probes(DEVICE, dtype, fp8_cache=True)) is None


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_fp8_keys_give_the_same_bits_whether_their_copy_has_room_or_not(dtype, monkeypatch):
    probes, results = Probes(DEVICE, dtype, heads=2, fp8_cache=True), []
    for blocks in (3, 16):
        monkeypatch.setattr(widening, "_COPY_BYTES", blocks * 2 * 2 * BLOCK_TOKENS * 64 * 2)
        results += probes.prefill_attention(triton_ops.prefill_attention)
    assert torch.equal(*results)


def test_every_half_precision_value_is_cached_as_its_nearest_fp8_value():
    finite = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16)
    qkv = torch.cat([finite, -finite]).view(31, 1, 8, 256).repeat(1, 3, 1, 1).flatten(1, 2)
    slots = torch.arange(31, dtype=torch.int32, device=DEVICE)
    keys, values = torch.zeros(2, 1, 8, 64, 256, device=DEVICE).to(torch.float8_e4m3fn)
    angles = torch.zeros(31, 256, device=DEVICE)
    triton_ops.rope_and_store(qkv.to(DEVICE), slots, slots, angles, keys, values)
    expected = qkv[:, 16:].clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(values[0, :, :31].transpose(0, 1).float().cpu(), expected)


def assert_fused_gate_equals_its_reference(tokens, outputs):
    x, weight = torch.randn(tokens, 200) / 14, torch.randn(2 * outputs, 200)
    x, weight = x.to(DEVICE, torch.float16), weight.to(DEVICE, torch.float16)
    fused = gated.fused_gated_linear(x, weight)
    assert disagreement([fused], [reference.gated_linear(x, weight)], torch.float16) is None


# Of the ten blocks, the last wave has all the programs, too many to halve, half, and fewer.
@pytest.mark.parametrize("programs", [5, 6, 4, 7, 32])
def test_the_fused_gate_with_blocks_that_are_cut_off(programs, monkeypatch):
    monkeypatch.setattr(gated.gpus, "multiprocessors", lambda _: programs)
    assert_fused_gate_equals_its_reference(530, 200)


@pytest.mark.parametrize("tokens", [96, 128])
@pytest.mark.parametrize("strip", gated._STRIPS, ids=str)
def test_the_fused_gate_in_each_strip(strip, tokens, monkeypatch):
    monkeypatch.setattr(gated, "_strip", lambda *_: strip)
    assert_fused_gate_equals_its_reference(tokens, 3 * sum(strip) - 8)


@pytest.mark.parametrize(
    "outputs, width", [(4864, 48), (9472, 80), (13824, 128), (18944, 144), (27648, 128)]
)
def test_strips_cover_the_outputs_in_the_fewest_waves(outputs, width):
    assert sum(gated._strip(outputs, 132)) == width


@pytest.mark.parametrize("tokens", [65, 257])
def test_attention_in_tiles_with_a_class_token(tokens):
    qkv = torch.randn(2, tokens, 3, 3, 64)
    qkv[:, 0] *= 3  # so that leaving it out would show
    q, k, v = qkv.to(DEVICE, torch.float16).unbind(2)
    expected = reference.tile_attention(q.float(), k.float(), v.float()).half()
    assert disagreement([attend_after_class_token(q, k, v)], [expected], torch.float16) is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_fused_gelu_is_as_near_to_the_exact_one_as_its_reference(dtype):
    x, weight, bias = (torch.randn(s, device=DEVICE).to(dtype) for s in [(512, 64), (256, 64), 256])
    exact = reference.activated_linear(x.double(), weight.double() / 4, bias.double(), "gelu")
    ours, plain = (
        (ops.activated_linear(x, weight / 4, bias, "gelu") - exact).norm()
        for ops in (triton_ops, reference)
    )
    assert ours <= plain


def test_a_wrong_kernel_is_caught(monkeypatch):
    monkeypatch.setattr(triton_ops, "silu_mul", lambda x: 1.01 * reference.silu_mul(x))
    assert "differs" in check_kernel("silu_mul", Probes(DEVICE, torch.float16))
    monkeypatch.setattr(triton_ops, "silu_mul", lambda x: torch.nan * reference.silu_mul(x))
    assert "differs" in check_kernel("silu_mul", Probes(DEVICE, torch.float16))


@pytest.mark.parametrize(
    "option", [{"qk_norm": True}, {"mrope": True}, {"rotary_size": 16}], ids=str
)
def test_each_option_of_rope_counts_alone_and_with_the_others(option):
    plain, probes = Probes(DEVICE, torch.float32), Probes(DEVICE, torch.float32, **option)
    assert check_kernel("rope_and_store", probes) is None
    assert (
        check_kernel("rope_and_store", dataclasses.replace(probes, qk_norm=True, mrope=True))
        is None
    )
    results = (p.rope_and_store(reference.rope_and_store) for p in (plain, probes))
    assert disagreement(*results, torch.float32)


@pytest.mark.parametrize("head_size", [72, 80])
@pytest.mark.parametrize("name", ["rotate_heads", "varlen_attention"])
def test_tower_heads_that_are_not_a_power_of_two(name, head_size):
    assert check_kernel(name, Probes(DEVICE, torch.float16, heads=2, head_size=head_size)) is None


@pytest.mark.parametrize("form", ["fp8 rows", "fp8 groups", "int4 32", "int4 128"])
def test_quantised_experts(form):
    probes = Probes(DEVICE, torch.float16, hidden=256)

    def stacked(outputs, inputs):
        if form.startswith("int4"):
            weight = probes.int4_weight(3 * outputs, inputs, int(form.split()[1]))
        else:
            plain = torch.randn(3 * outputs, inputs, device=DEVICE) * inputs**-0.5
            weight = Fp8Weight.quantize(plain, grouped=form == "fp8 groups")
        return like(weight, [tensor.unflatten(0, (3, -1)) for tensor in weight.tensors])

    weights = ExpertWeights(stacked(320, 256), stacked(256, 160), 0, 3, 2, normalize=False)
    results = [probes.run_experts(ops.experts, weights, (1, 12)) for ops in (triton_ops, reference)]
    assert disagreement(*results, torch.float16) is None


def test_a_token_of_nan_reaches_no_other_through_the_experts():
    gate_up, down = torch.randn(4, 64, 32, device=DEVICE), torch.randn(4, 32, 32, device=DEVICE)
    weights = ExpertWeights(gate_up / 6, down / 6, 0, 4, 2, normalize=True)
    x, logits = torch.randn(20, 32, device=DEVICE), torch.randn(20, 4, device=DEVICE)
    expected = reference.experts(x, logits, weights)[15:]
    x[:15], logits[:15] = torch.nan, torch.nan
    out = triton_ops.experts(x, logits, weights)
    assert out[:15].isnan().all() and disagreement([out[15:]], [expected], torch.float32) is None


@pytest.mark.parametrize("ops", [triton_ops, reference], ids=["triton", "reference"])
@pytest.mark.parametrize("decodes, runs", [(2, []), (9, []), (1, [(0, 3), (60, 9), (126, 18)])])
def test_a_padded_mixed_batch_equals_dense_attention(ops, decodes, runs):
    torch.manual_seed(0)
    spans = [(length, 1) for length in (0, 1, 63, 64, 65, 5, 9, 130, 700)[-decodes:]]
    spans += [*runs, (100, 140), (0, 2), (64, 1)]
    heads, kv_heads, size = 4, 2, 32
    free = torch.randperm(40).tolist()
    keys, values = torch.full((2, 40, kv_heads, BLOCK_TOKENS, size), torch.nan)
    sequences, queries, expected = [], [], []
    for start, count in spans:
        blocks = [free.pop() for _ in range(-(-(start + count) // BLOCK_TOKENS))]
        k, v = torch.randn(2, start + count, kv_heads, size)
        for position in range(start + count):
            at = blocks[position // BLOCK_TOKENS], slice(None), position % BLOCK_TOKENS
            keys[at], values[at] = k[position], v[position]
        q = torch.randn(count, heads, size)
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / size**0.5
        future = torch.arange(start + count) > torch.arange(start, start + count)[:, None]
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1)))
        sequences.append((start, count, blocks, len(sequences) < decodes + len(runs)))
        queries.append(q)
    tables = plan_attention(sequences, 264)
    padding = {
        name: getattr(tables, name) + [0] * 8 for name in ("decodes", "splits", "query_blocks")
    }
    metadata = dataclasses.replace(tables, **padding).to(DEVICE)
    q, keys, values = (tensor.to(DEVICE) for tensor in (torch.cat(queries), keys, values))
    out = torch.full_like(q, torch.nan)
    ops.prefill_attention(q, keys, values, metadata, out)
    ops.decode_attention(q, keys, values, metadata, out)
    torch.testing.assert_close(out.cpu(), torch.cat(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_tables_fit_the_room_that_graphs_keep_for_them(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 10 ** rng.integers(1, 6), rng.integers(1, 200)).tolist()
    counts = rng.integers(2, 600, rng.integers(1, 16)).tolist()
    decodes = [(length, int(rng.integers(1, 2 + seed % 3 * 9))) for length in lengths]
    sequences = [(*span, range(2000), True) for span in decodes]
    sequences += [(7, count, range(2000), False) for count in counts]
    tables = plan_attention(sequences, wave := 528 // (1 + seed % 8) if seed % 5 else None)
    tokens, splits = sum(count for _, count in decodes), np.reshape(tables.splits, (-1, 4))
    assert len(splits) <= most_splits(tokens, wave)
    assert sum(tables.decodes[3::4]) <= MAX_RUN_SPLITS * tokens + (len(splits) if wave else 0)
    assert len(tables.query_blocks) // 4 <= most_query_blocks(sum(counts), len(counts))
    seen = [0] * tokens
    for row, count, start, stop in splits:
        for token in range(row, row + count):
            seen[token] += min(stop, tables.decodes[4 * token]) - start
    assert seen == [length + n + 1 for length, count in decodes for n in range(count)]


@pytest.mark.parametrize(
    "lengths, splits",
    [
        ([2400], 38),
        ([600, 760] * 64, 128),
        ([2400] * 40, 120),
        ([2400] * 80, 240),
        ([300] * 300, 300),
        ([16000] + [100] * 127, 190),
    ],
)
def test_decode_splits_fill_whole_waves_of_132(lengths, splits):
    tables = plan_attention([(length, 1, range(300), True) for length in lengths], 132)
    assert len(tables.splits) // 4 == splits


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [5, 1024, 1026])
def test_logits_of_a_batch_with_any_vocabulary(vocab):
    x, weight = (torch.randn(rows, 64, device=DEVICE).bfloat16() for rows in (3, vocab))
    expected = reference.logits(x.float(), weight.float())
    assert disagreement([triton_ops.logits(x, weight)], [expected], torch.float32) is None


def sample(ops, logits, settings, keys):
    settings = torch.tensor([settings], dtype=torch.float32).repeat(len(keys), 1)
    arguments = logits.expand(len(keys), -1).contiguous(), settings, keys
    return ops.sample(*(tensor.to(DEVICE) for tensor in arguments)).cpu()


def random_keys(count):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**31), 2**31, (count, 2), dtype=torch.int32, generator=generator)


@pytest.mark.parametrize(
    "settings, weights",
    [
        ((1, 0, 1, 0), [5, 40, 10, 30, 15]),
        ((0.5, 0, 1, 0), [25, 1600, 100, 900, 225]),
        ((1, 2, 1, 0), [0, 40, 0, 30, 0]),
        ((1, 0, 0.8, 0), [0, 40, 0, 30, 15]),
        # top_p counts within what top_k has left: 70 of 85.
        ((1, 3, 0.8, 0), [0, 40, 0, 30, 0]),
        ((1, 0, 0, 0), [0, 1, 0, 0, 0]),
        ((1, 0, 1, 0.2), [0, 40, 10, 30, 15]),
        ((0, 0, 1, 0), [0, 1, 0, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(settings, weights):
    logits, keys = torch.tensor([5.0, 40, 10, 30, 15]).log(), random_keys(4000)
    tokens = sample(reference, logits, settings, keys)
    shares, expected = tokens.bincount(minlength=5) / 4000, torch.tensor(weights) / sum(weights)
    assert torch.equal(shares > 0, expected > 0)
    assert (shares - expected).abs().max() < 0.025
    assert torch.equal(sample(triton_ops, logits, settings, keys[:24]), tokens[:24])


@pytest.mark.parametrize("settings", [(1, 50, 1, 0), (1.5, 0, 0.9, 0), (0.8, 300, 0.5, 0.01)])
def test_samples_from_a_large_vocabulary_with_ties_and_forbidden_tokens(settings):
    logits = (
        (3 * torch.randn(20_001, generator=torch.Generator().manual_seed(1))).bfloat16().float()
    )
    logits[::3] -= 1e30
    tokens = sample(triton_ops, logits, settings, random_keys(6))
    assert torch.equal(tokens, sample(reference, logits, settings, random_keys(6)))
    assert (tokens % 3 != 0).all()


@pytest.mark.parametrize("ops", [triton_ops, reference], ids=["triton", "reference"])
@pytest.mark.parametrize("settings", [(0, 0, 1, 0), (1, 3, 0.9, 0)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nothing_is_sampled_from_logits_that_are_not_finite(ops, settings, value):
    assert sample(ops, torch.tensor([1, 2, value, 0, 3]), settings, random_keys(1)).tolist() == [-1]


@pytest.mark.parametrize("ops", [triton_ops, reference], ids=["triton", "reference"])
@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("old, new", [((90, 40), (31, 50)), ((1, 1), (9, 9)), ((300, 7), (20, 7))])
def test_resize_matches_pillow(ops, filter, old, new):
    image = picture(0, *old)
    expected = np.asarray(image.resize(new, Image.Resampling[filter.upper()])).astype(int)
    resized = ops.resize(torch.from_numpy(np.array(image)).to(DEVICE), *new, filter).cpu().numpy()
    assert np.abs(resized - expected).max() <= 1
    assert (resized != expected).mean() < 0.02
