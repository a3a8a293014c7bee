"""Builds a rank's decoder from its slices of the checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm.device.weights import Weights, with_progress
from chiasm.models import DecoderSpec
from chiasm.planning.sharding import Shard
from chiasm_kernels import Kernels
from chiasm_kernels.fp8 import round_rows
from chiasm_kernels.packing import Packed
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.model.awq import read_packed, whole_groups
from chiasm_llm.rank.model.decoder import Decoder, Layer, Linear


def load_decoder(
    spec: DecoderSpec,
    weights: Weights,
    shards: list[Shard],
    group: Group,
    kernels: Kernels,
    *,
    fp8: bool = False,
) -> Decoder:
    """With `fp8`, each layer's matrices are rounded as they are read."""
    shard = shards[group.rank]
    embedding = weights.read(spec.tensors["embedding"], shard.vocab)
    layers = [
        _LayerReader(spec, weights, shard, kernels, fp8, layer).read()
        for layer in with_progress(spec.layers, "language model")
    ]
    head = embedding
    if spec.tensors["head"] in weights:
        head = weights.read(spec.tensors["head"], shard.vocab)
    return Decoder(
        spec=spec,
        shards=shards,
        group=group,
        kernels=kernels,
        embedding=embedding,
        layers=layers,
        final_norm=weights.read(spec.tensors["final_norm"]),
        head=partial(kernels.logits, weight=head),
        angles=_angles(spec).to(weights.device),
    )


def _angles(spec: DecoderSpec) -> Tensor:
    """In fp32, as in training: 16 bits cannot tell long positions apart.

    With a switch, the long sequences' rows follow the short ones'; the scheduler adds the offset.
    """
    rope = spec.rope
    periods = rope.theta ** (torch.arange(0, spec.head_size, 2) / spec.head_size)
    tables = [(spec.max_positions, rope.stretch)]
    if rope.switch:
        tables = [(rope.switch, rope.stretch), (spec.max_positions, rope.long_stretch)]
    angles = torch.cat(
        [torch.arange(rows).outer(1 / (torch.tensor(by) * periods)) for rows, by in tables]
    )
    return rope.gain * torch.cat([angles.cos(), angles.sin()], dim=1)


class _Outputs(NamedTuple):
    """Some rows of the matrix that has this role."""

    role: str
    rows: range


def _scaled(part: range, size: int, offset: int = 0) -> range:
    return range(offset + part.start * size, offset + part.stop * size)


@dataclass(frozen=True)
class _LayerReader:
    spec: DecoderSpec
    weights: Weights
    shard: Shard
    kernels: Kernels
    fp8: bool
    layer: int

    def read(self) -> Layer:
        spec, shard, hidden = self.spec, self.shard, range(self.spec.hidden)
        qk_norm = None
        if "q_norm" in spec.tensors:
            qk_norm = torch.stack([self._tensor("q_norm"), self._tensor("k_norm")])
        return Layer(
            attention_norm=self._tensor("attention_norm"),
            qkv=self._linear(self._qkv(), hidden),
            qk_norm=qk_norm,
            out=self._linear([_Outputs("out", hidden)], _scaled(shard.heads, spec.head_size)),
            mlp_norm=self._tensor("mlp_norm"),
            mlp=self._mlp(),
        )

    def _mlp(self) -> Linear:
        hidden = range(self.spec.hidden)
        up = self._linear(self._gate_up(), hidden, gated=True)
        down = self._linear([_Outputs("down", hidden)], self.shard.mlp)
        if self.fp8:
            # A batch's gate is applied while it is rounded, which saves a pass over it.
            return lambda x: (
                down(up(x)) if len(x) == 1 else down(up(x, gated=False), gated_input=True)
            )
        return lambda x: down(up(x))

    def _qkv(self) -> list[_Outputs]:
        """Where this rank's queries, keys and values are stored."""
        spec, size = self.spec, self.spec.head_size
        heads, kv_heads = self.shard.heads, self.shard.kv_heads
        if "grouped_qkv" in spec.tensors:
            group = spec.heads // spec.kv_heads
            # A rank has whole groups, or some of the queries of one.
            first = heads.start % group
            queries = range(first, first + min(len(heads), group))
            return [
                _Outputs("grouped_qkv", _scaled(places, size, kv * (group + 2) * size))
                for places in (queries, range(group, group + 1), range(group + 1, group + 2))
                for kv in kv_heads
            ]
        wanted = (heads, kv_heads, kv_heads)
        if "qkv" in spec.tensors:
            starts = (0, spec.heads * size, (spec.heads + spec.kv_heads) * size)
            return [_Outputs("qkv", _scaled(wanted[n], size, starts[n])) for n in range(3)]
        return [_Outputs(role, _scaled(wanted[n], size)) for n, role in enumerate("qkv")]

    def _gate_up(self) -> list[_Outputs]:
        mlp = self.shard.mlp
        if "gate_up" in self.spec.tensors:
            return [_Outputs("gate_up", _scaled(mlp, 1, start)) for start in (0, self.spec.mlp)]
        return [_Outputs("gate", mlp), _Outputs("up", mlp)]

    def _linear(
        self, parts: list[_Outputs], inputs: range, *, gated: bool = False
    ) -> Callable[..., Tensor]:
        ops, bias = self.kernels, None
        if f"{parts[0].role}.bias" in self.spec.tensors:
            bias = torch.cat([self._tensor(f"{role}.bias", rows) for role, rows in parts])
        if self.spec.awq:
            return self._packed_linear(parts, inputs, bias, gated)
        weight = torch.cat([self._tensor(role, rows, inputs) for role, rows in parts])
        if self.fp8:
            weight, scales = round_rows(weight)
            return partial(ops.fp8_linear, weight=weight, scales=scales, bias=bias, gated=gated)
        if gated:
            return partial(ops.gated_linear, weight=ops.prepack(weight))
        return partial(ops.linear, weight=ops.prepack(weight), bias=bias)

    def _packed_linear(
        self, parts: list[_Outputs], inputs: range, bias: Tensor | None, gated: bool
    ) -> Linear:
        held = whole_groups(inputs)
        weight = Packed.stack(
            [read_packed(self.weights, self._name(role), rows, held) for role, rows in parts]
        )
        linear = partial(self.kernels.packed_linear, weight=weight, bias=bias, gated=gated)
        if held == inputs:
            return linear
        # Heads of 64 or 96 can end inside a group. The other rank's inputs count as zero here.
        padding = (inputs.start - held.start, held.stop - inputs.stop)
        return lambda x: linear(F.pad(x, padding))

    def _tensor(self, role: str, *part: range) -> Tensor:
        return self.weights.read(self._name(role), *part)

    def _name(self, role: str) -> str:
        return self.spec.tensors[role].format(self.layer)
