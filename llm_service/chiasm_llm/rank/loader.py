"""Builds a rank's decoder from its slices of the checkpoint's tensors."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from chiasm.models import DecoderSpec
from chiasm.weights import Weights, with_progress
from chiasm_kernels import Kernels
from chiasm_llm.rank.decoder import Decoder, Layer
from chiasm_llm.rank.group import Group
from chiasm_llm.rank.sharding import Shard


def load_decoder(
    spec: DecoderSpec, weights: Weights, shards: list[Shard], group: Group, kernels: Kernels
) -> Decoder:
    shard = shards[group.rank]
    embedding = weights.read(spec.tensors["embedding"], (spec.vocab, spec.hidden), shard.vocab)
    layers = [
        _LayerReader(spec, weights, shard, kernels, layer).read()
        for layer in with_progress(spec.layers, "language model")
    ]
    head = embedding
    if spec.tensors["head"] in weights:
        head = weights.read(spec.tensors["head"], (spec.vocab, spec.hidden), shard.vocab)
    return Decoder(
        spec=spec,
        shards=shards,
        group=group,
        kernels=kernels,
        embedding=embedding,
        layers=layers,
        final_norm=weights.read(spec.tensors["final_norm"], (spec.hidden,)),
        head=partial(kernels.logits, weight=head),
        angles=_angles(spec).to(weights.device),
    )


def _angles(spec: DecoderSpec) -> Tensor:
    """In fp32, as in training: 16 bits cannot tell long positions apart."""
    exponents = torch.arange(0, spec.head_size, 2, dtype=torch.float32) / spec.head_size
    positions = torch.arange(spec.max_positions, dtype=torch.float32)
    angles = torch.outer(positions, 1 / spec.rope_theta**exponents)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@dataclass(frozen=True)
class _LayerReader:
    spec: DecoderSpec
    weights: Weights
    shard: Shard
    kernels: Kernels
    layer: int

    def read(self) -> Layer:
        spec, shard, linear = self.spec, self.shard, self.kernels.linear
        hidden, size = spec.hidden, spec.head_size
        q = range(shard.heads.start * size, shard.heads.stop * size)
        kv = range(shard.kv_heads.start * size, shard.kv_heads.stop * size)
        qkv = [("q", spec.heads * size, q), *((r, spec.kv_heads * size, kv) for r in "kv")]
        qkv_weight = torch.cat([self._tensor(r, (width, hidden), rows) for r, width, rows in qkv])
        qkv_bias = qk_norm = None
        if "q.bias" in spec.tensors:
            qkv_bias = torch.cat([self._tensor(f"{r}.bias", (n,), rows) for r, n, rows in qkv])
        if "q_norm" in spec.tensors:
            qk_norm = torch.stack([self._tensor(role, (size,)) for role in ("q_norm", "k_norm")])
        gate_up = [self._tensor(role, (spec.mlp, hidden), shard.mlp) for role in ("gate", "up")]
        return Layer(
            attention_norm=self._tensor("attention_norm", (hidden,)),
            qkv=partial(linear, weight=qkv_weight, bias=qkv_bias),
            qk_norm=qk_norm,
            out=partial(linear, weight=self._tensor("out", (hidden, spec.heads * size), q, 1)),
            mlp_norm=self._tensor("mlp_norm", (hidden,)),
            gated_up=partial(self.kernels.gated_linear, weight=torch.cat(gate_up)),
            down=partial(linear, weight=self._tensor("down", (hidden, spec.mlp), shard.mlp, 1)),
        )

    def _tensor(
        self, role: str, shape: tuple[int, ...], part: range | None = None, axis: int = 0
    ) -> Tensor:
        return self.weights.read(self.spec.tensors[role].format(self.layer), shape, part, axis)
