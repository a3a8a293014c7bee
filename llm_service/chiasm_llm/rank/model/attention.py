"""The attention mixer: grouped queries over the paged KV cache, with an optional output gate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from chiasm.models import DecoderSpec
from chiasm_kernels import Kernels, Linear
from chiasm_llm.rank.cache import Cache
from chiasm_llm.rank.inputs import Inputs
from chiasm_llm.rank.model.reader import LayerReader, Rows, scaled


@dataclass(frozen=True)
class Rotary:
    """The table of RoPE angles, which all layers share."""

    # fp32 [positions, rotated channels]: cosines, then sines.
    angles: Tensor
    # Under M-RoPE, the position axis of each frequency.
    axes: Tensor | None

    @classmethod
    def of(cls, spec: DecoderSpec, device: torch.device) -> "Rotary":
        """In fp32, as in training: 16 bits cannot tell long positions apart.

        With a switch, long sequences' rows follow the short ones', and the scheduler adds the
        offset.
        """
        rope, pairs = spec.rope, len(spec.rope.stretch)
        periods = rope.theta ** (torch.arange(pairs) / pairs)
        tables = [(spec.max_positions, rope.stretch)]
        if rope.switch:
            tables = [(rope.switch, rope.stretch), (spec.max_positions, rope.long_stretch)]
        frequencies = [(rows, (1 / (torch.tensor(by) * periods)).to(device)) for rows, by in tables]
        angles = torch.cat([torch.arange(rows, device=device).outer(f) for rows, f in frequencies])
        axes = torch.tensor(rope.axes, dtype=torch.int32, device=device) if rope.axes else None
        return cls(rope.gain * torch.cat([angles.cos(), angles.sin()], dim=1), axes)


@dataclass(frozen=True)
class Attention:
    """One layer's attention, over this rank's heads."""

    kernels: Kernels
    layer: int
    rotary: Rotary
    # Gives all queries, all keys, all values, and then any gates.
    qkv: Linear
    qkv_heads: int
    head_size: int
    qk_norm: Tensor | None
    eps: float
    out: Linear

    def mix(self, x: Tensor, inputs: Inputs, cache: Cache) -> Tensor:
        ops, (keys, values) = self.kernels, cache.kv[self.layer]
        projected = self.qkv(x).view(len(x), -1, self.head_size)
        qkv, gates = projected.tensor_split([self.qkv_heads], 1)
        angles, axes = self.rotary.angles, self.rotary.axes
        q = ops.rope_and_store(
            qkv, inputs.positions, inputs.slots, angles, keys, values, self.qk_norm, self.eps, axes
        )
        x = q.new_empty(q.shape)
        ops.decode_attention(q, keys, values, inputs.attention, x)
        ops.prefill_attention(q, keys, values, inputs.attention, x)
        return ops.sigmoid_mul(x.flatten(1), gates.flatten(1)) if gates.numel() else x.flatten(1)


def read_attention(read: LayerReader, rotary: Rotary) -> Attention:
    spec, shard, qk_norm = read.spec, read.shard, None
    if "q_norm" in spec.tensors:
        norms = [read.tensor(role, dtype=torch.float32) for role in ("q_norm", "k_norm")]
        qk_norm = torch.stack(norms) + spec.norm_offset
    return Attention(
        kernels=read.kernels,
        layer=read.layer,
        rotary=rotary,
        qkv=read.linear(_qkv_rows(spec, shard.heads, shard.kv_heads)),
        qkv_heads=len(shard.heads) + 2 * len(shard.kv_heads),
        head_size=spec.head_size,
        qk_norm=qk_norm,
        eps=spec.norm_eps,
        out=read.output_linear("out", scaled(shard.heads, spec.head_size)),
    )


def _qkv_rows(spec: DecoderSpec, heads: range, kv_heads: range) -> list[Rows]:
    """Where this rank's queries, keys, values and gates are stored."""
    size = spec.head_size
    if "grouped_qkv" in spec.tensors:
        group = spec.heads // spec.kv_heads
        # A rank has whole groups, or some of the queries of one.
        first = heads.start % group
        queries = range(first, first + min(len(heads), group))
        return [
            Rows("grouped_qkv", scaled(places, size, kv * (group + 2) * size))
            for places in (queries, range(group, group + 1), range(group + 1, group + 2))
            for kv in kv_heads
        ]
    if "qkv" in spec.tensors:
        starts = (0, spec.heads * size, (spec.heads + spec.kv_heads) * size)
        wanted = zip((heads, kv_heads, kv_heads), starts, strict=True)
        return [Rows("qkv", scaled(own, size, start)) for own, start in wanted]
    kv = [Rows(role, scaled(kv_heads, size)) for role in "kv"]
    if "gated_q" not in spec.tensors:
        return [Rows("q", scaled(heads, size)), *kv]
    halves = [Rows("gated_q", scaled(range(n, n + 1), size)) for n in scaled(heads, 2)]
    return [*halves[::2], *kv, *halves[1::2]]
