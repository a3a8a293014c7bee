"""Builds a rank's decoder from its slices of the checkpoint's tensors."""

import dataclasses

import torch

from chiasm.device.adapters import AdapterWeights
from chiasm.device.weights import Weights, with_progress
from chiasm.models import DecoderSpec
from chiasm.planning.cache import CacheLayout, cache_specs
from chiasm.planning.sharding import Shard
from chiasm_kernels import BLOCK_TOKENS, AdapterSelection, Kernels, Probes, select_kernels
from chiasm_kernels.invariant import InvariantKernels
from chiasm_kernels.linear import make_head, make_linear
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.model.attention import Attention, Rotary, read_attention
from chiasm_llm.rank.model.decoder import Decoder, Layer, Mtp
from chiasm_llm.rank.model.deltanet import read_deltanet
from chiasm_llm.rank.model.mlp import read_experts, read_gated_mlp
from chiasm_llm.rank.model.reader import LayerReader, Rows

_KERNELS = (
    "add_norm",
    "decode_attention",
    "embed",
    "logsumexp",
    "prefill_attention",
    "rope_and_store",
    "rule_out",
    "sample",
)


def decoder_kernels(
    spec: DecoderSpec,
    shard: Shard,
    device: torch.device,
    dtype: torch.dtype,
    *,
    fp8_cache: bool = False,
    invariant: bool = False,
) -> Kernels:
    """Checks each kernel at this shard's sizes and options, which it is compiled for."""
    names = [*_KERNELS, *(["sigmoid_mul"] if "gated_q" in spec.tensors else [])]
    probes = Probes(
        device,
        dtype,
        hidden=spec.hidden,
        heads=len(shard.heads),
        kv_heads=len(shard.kv_heads),
        head_size=spec.head_size,
        vocab=spec.vocab,
        rotary_size=2 * len(spec.rope.stretch),
        mrope=bool(spec.rope.mrope_section),
        qk_norm="q_norm" in spec.tensors,
        norm_offset=spec.norm_offset,
        fp8_cache=fp8_cache,
        invariant=invariant,
    )
    if delta := spec.deltanet:
        layout = CacheLayout(cache_specs(spec, shard, dtype.itemsize, fp8=fp8_cache), BLOCK_TOKENS)
        heads = len(shard.key_heads), len(shard.value_heads)
        probes = dataclasses.replace(
            probes,
            deltanet_sizes=(*heads, delta.key_size, delta.value_size, delta.conv_width),
            state_bytes=(layout.record_bytes, layout.log_bytes, layout.block_bytes),
        )
        names.append("deltanet")
    return (InvariantKernels if invariant else select_kernels)(names, probes)


def load_decoder(
    spec: DecoderSpec,
    weights: Weights,
    shards: list[Shard],
    group: Group,
    kernels: Kernels,
    *,
    fp8: bool = False,
    adapters: AdapterWeights | None = None,
) -> Decoder:
    """With `fp8`, each layer's matrices are quantised as they are read."""
    shard, rotary = shards[group.rank], Rotary.of(spec, weights.device)
    embedding = weights.read(spec.tensors["embedding"], shard.vocab)
    selection = AdapterSelection(embedding.new_zeros(1, dtype=torch.int32))
    adapted = (adapters, selection) if adapters else None
    layers = [
        _read_layer(LayerReader(spec, weights, shard, kernels, fp8, layer, adapted), rotary)
        for layer in with_progress(spec.layers, "language model")
    ]
    head = embedding
    if spec.tensors["head"] in weights:
        head = weights.read(spec.tensors["head"], shard.vocab)
    final_norm = weights.read(spec.tensors["final_norm"])
    parts = embedding, layers, final_norm, make_head(kernels, head)
    decoder = Decoder(spec, shards, group, kernels, *parts, selection if adapters else None)
    if spec.mtp is None:
        return decoder
    read = LayerReader(spec.mtp, weights, shard, kernels, fp8, layer=0)
    return dataclasses.replace(decoder, mtp=_read_mtp(read, rotary, decoder))


def _read_mtp(read: LayerReader, rotary: Rotary, model: Decoder) -> Mtp:
    layer, hidden = _read_layer(read, rotary), read.spec.hidden
    assert isinstance(layer.mixer, Attention)
    # In the cache, it comes after the model's layers.
    mixer = dataclasses.replace(layer.mixer, layer=model.spec.layers)
    return Mtp(
        embedding_norm=read.tensor("embedding_norm"),
        hidden_norm=read.tensor("hidden_norm"),
        join=make_linear(
            read.kernels, read.matrix([Rows("join", range(hidden))], range(2 * hidden))
        ),
        decoder=dataclasses.replace(
            model,
            spec=read.spec,
            layers=[dataclasses.replace(layer, mixer=mixer)],
            final_norm=read.tensor("final_norm"),
            adapters=None,
        ),
    )


def _read_layer(read: LayerReader, rotary: Rotary) -> Layer:
    spec, layer = read.spec, read.layer
    return Layer(
        mixer_norm=read.tensor("attention_norm"),
        mixer=read_deltanet(read) if spec.has_deltanet(layer) else read_attention(read, rotary),
        mlp_norm=read.tensor("mlp_norm"),
        mlp=read_experts(read) if spec.has_experts(layer) else read_gated_mlp(read),
    )
