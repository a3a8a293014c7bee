"""The decoder's equations, over one rank's slice of the weights."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from chiasm.models import DecoderSpec
from chiasm.planning.sharding import Shard
from chiasm_kernels import Kernels
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.inputs import Inputs

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    # The down projection of SiLU of the gate projection, times the up projection.
    mlp: Linear


@dataclass(frozen=True)
class Decoder:
    """The residual stream is fp32 in every dtype: it is what grows out of fp16's range."""

    spec: DecoderSpec
    shards: list[Shard]
    group: Group
    kernels: Kernels
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Linear
    # [positions, head_size]: cosines, then sines.
    angles: Tensor

    @property
    def shard(self) -> Shard:
        return self.shards[self.group.rank]

    def forward(
        self, residual: Tensor, inputs: Inputs, cache: Tensor, on_layer: Callable[[], None]
    ) -> Tensor:
        """Returns the final hidden state of each chunk's last token.

        `cache` is [layers, 2, blocks, kv_heads, BLOCK_TOKENS, head_size].
        """
        ops, eps, update = self.kernels, self.spec.norm_eps, None
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            x = ops.add_norm(residual, update, layer.attention_norm, eps)
            qkv = layer.qkv(x).view(len(x), -1, self.spec.head_size)
            q = ops.rope_and_store(
                qkv, inputs.positions, inputs.slots, self.angles, keys, values, layer.qk_norm, eps
            )
            x = q.new_empty(q.shape)
            ops.decode_attention(q, keys, values, inputs.metadata, x)
            ops.prefill_attention(q, keys, values, inputs.metadata, x)
            if layer is self.layers[-1] and len(inputs.metadata.tiles):
                # From here on, nothing reads the other tokens.
                x, residual = (t.index_select(0, inputs.last_rows) for t in (x, residual))
            update = self.group.sum(layer.out(x.flatten(1)))
            x = ops.add_norm(residual, update, layer.mlp_norm, eps)
            update = self.group.sum(layer.mlp(x))
            on_layer()
        return ops.add_norm(residual, update, self.final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [rows, vocab]."""
        return self.group.join_columns(self.head(hidden), [len(s.vocab) for s in self.shards])
