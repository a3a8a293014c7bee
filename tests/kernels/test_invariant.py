"""The invariant operations give a row the same bits in any batch. A GPU gets a model's sizes."""

import pytest
import torch

from chiasm_kernels import BLOCK_TOKENS, Probes, make_linear
from chiasm_kernels.attention_metadata import plan_attention
from chiasm_kernels.experts import ExpertWeights
from chiasm_kernels.invariant import InvariantKernels
from chiasm_kernels.invariant.products import Product, same_bits
from chiasm_kernels.linear import make_experts, make_gated_mlp, make_head
from chiasm_kernels.lora import AdapterSelection
from chiasm_kernels.probes import random_normal
from chiasm_kernels.quantized import Fp8Weight, like

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
HIDDEN, MLP, ROWS = (4096, 12288, 1500) if ON_GPU else (256, 200, 40)
FORMATS = ["plain", "fp8 rows", "fp8 groups", "int4"]


def normal(seed, *shape):
    return random_normal(seed, shape, DEVICE, DTYPE)


def invariant_kernels(*names, **sizes):
    return InvariantKernels(names, Probes(DEVICE, DTYPE, invariant=True, **sizes))


def matrix(form, outputs, inputs):
    if form == "int4":
        return Probes(DEVICE, DTYPE).int4_weight(outputs, inputs, 128 if ON_GPU else 32)
    plain = normal(1, outputs, inputs) * inputs**-0.5
    return plain if form == "plain" else Fp8Weight.quantize(plain, grouped=form == "fp8 groups")


def assert_invariant(kernels, of_rows):
    assert not kernels.fallbacks
    whole = of_rows(slice(0, ROWS))
    assert whole.isfinite().all()
    for count in (n for n in (1, 2, 3, 17, 33, 100, 128, 300, 777) if n < ROWS):
        rows = slice(count % 7, count % 7 + count)
        assert same_bits(of_rows(rows), whole[rows]), count


@pytest.mark.parametrize("form", FORMATS)
def test_linear_layers(form):
    kernels, x = invariant_kernels(), normal(0, ROWS, HIDDEN)
    width = 128 * -(-MLP // 128) if form == "int4" else MLP
    layers = [
        make_gated_mlp(kernels, matrix(form, 2 * width, HIDDEN), matrix(form, HIDDEN, width)),
        make_linear(kernels, matrix(form, 48, HIDDEN), normal(2, 48)),
    ]
    for layer in layers:
        assert_invariant(kernels, lambda rows, layer=layer: layer(x[rows].clone()))


def test_log_probabilities_over_an_odd_vocabulary():
    vocab = 151674 if ON_GPU else 1001
    kernels, x = invariant_kernels("logsumexp", vocab=vocab), normal(0, ROWS, HIDDEN)
    head = make_head(kernels, matrix("plain", vocab, HIDDEN))
    assert_invariant(kernels, lambda rows: kernels.logsumexp(head(x[rows].clone()).contiguous()))


@pytest.mark.parametrize("form", FORMATS)
def test_experts(form):
    def stacked(outputs, inputs):
        weight = matrix(form, 16 * outputs, inputs)
        tensors = [weight] if form == "plain" else weight.tensors
        return like(weight, [tensor.unflatten(0, (16, -1)) for tensor in tensors])

    width, hidden = (512, 2048) if ON_GPU else (128, 128)
    weights = ExpertWeights(stacked(2 * width, hidden), stacked(hidden, width), 0, 16, 4, True)
    kernels, x, logits = invariant_kernels(), normal(0, ROWS, hidden), normal(3, ROWS, 32).float()
    experts, slots = make_experts(kernels, weights, hidden, shared=True), x.new_zeros(ROWS).int()
    assert_invariant(
        kernels, lambda rows: experts(x[rows].clone(), logits[rows], x[rows], slots[rows].clone())
    )


def test_adapters():
    kernels, x = invariant_kernels(), normal(0, ROWS, HIDDEN)
    ids = (torch.arange(ROWS, device=DEVICE) // 3 % 6).int()
    factors = normal(2, 5, 32, HIDDEN) * HIDDEN**-0.5, normal(3, 5, 32, 512) / 6, ((0, 512, 0),)
    selection = AdapterSelection(ids)
    layer = make_linear(kernels, matrix("plain", 512, HIDDEN), lora=selection.bind(factors))

    def of_rows(rows):
        selection.ids = ids[rows].clone()
        return layer(x[rows].clone())

    assert_invariant(kernels, of_rows)


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("heads, head_size", [(28, 128), (16, 256)] if ON_GPU else [(8, 32)])
def test_attention_however_tokens_are_grouped(heads, head_size, fp8_cache):
    sizes = dict(heads=heads, kv_heads=4, head_size=head_size, fp8_cache=fp8_cache)
    kernels = invariant_kernels("decode_attention", "prefill_attention", **sizes)
    assert not kernels.fallbacks
    cache = normal(0, 2, 200 if ON_GPU else 20, 4, BLOCK_TOKENS, head_size)
    cache = cache.to(torch.float8_e4m3fn) if fp8_cache else cache
    blocks = range(cache.shape[1])
    q = normal(1, len(blocks) * BLOCK_TOKENS, heads, head_size)

    def attend(spans, decoding):
        tables = plan_attention([(*span, blocks, decoding) for span in spans], None)
        queries = torch.cat([q[start : start + count] for start, count in spans])
        out = torch.empty_like(queries)
        operation = kernels.decode_attention if decoding else kernels.prefill_attention
        operation(queries, *cache, tables.to(DEVICE), out)
        return out

    # These cross the ends of a block and of a split, and the length at which splits grow.
    for start in (0, 55, 505, 1020, *([8185] if ON_GPU else [])):
        alone = torch.cat([attend([(start + n, 1)], True) for n in range(20)])
        assert same_bits(attend([(start, 20), (700, 1)], True)[:20], alone)
    assert same_bits(attend([(0, 64), (64, 192), (256, 45)], False), attend([(0, 301)], False))


def test_a_product_that_depends_on_the_batch_is_caught():
    def split_when_small(x, weight):
        cuts = [77] if len(x) < 8 else []
        parts = zip(x.tensor_split(cuts, 1), weight.tensor_split(cuts, 1), strict=True)
        return sum(a @ b.T for a, b in parts)

    product, weight = Product(split_when_small, [4, 16]), matrix("plain", 64, HIDDEN)
    assert not product.is_invariant(lambda rows: normal(0, rows, HIDDEN), weight)
