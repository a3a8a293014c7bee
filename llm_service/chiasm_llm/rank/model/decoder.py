"""The decoder's equations, over one rank's slice of the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from chiasm.models import DecoderSpec
from chiasm.planning.sharding import Shard
from chiasm_kernels import Kernels, Linear
from chiasm_llm.rank.cache import Cache
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.inputs import Inputs


class Mixer(Protocol):
    """The part of a layer in which tokens see each other. It alone uses the cache."""

    def mix(self, x: Tensor, inputs: Inputs, cache: Cache) -> Tensor: ...

    @property
    def out(self) -> Linear:
        """Projects what `mix` returned back to the hidden state."""


# Takes the hidden state and each token's slot, which is negative for padding.
Mlp = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    """A mixer and an MLP, each after a norm. Summed over the ranks, each updates the residual."""

    mixer_norm: Tensor
    mixer: Mixer
    mlp_norm: Tensor
    mlp: Mlp


@dataclass(frozen=True)
class Decoder:
    """One rank's part of the language model.

    The residual stream is fp32 in every dtype, since it is what grows out of fp16's range.
    """

    spec: DecoderSpec
    shards: list[Shard]
    group: Group
    kernels: Kernels
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Linear

    @property
    def shard(self) -> Shard:
        return self.shards[self.group.rank]

    def forward(
        self,
        residual: Tensor,
        deepstack: Tensor,
        inputs: Inputs,
        cache: Cache,
        on_layer: Callable[[], None],
    ) -> Tensor:
        """Returns the final hidden state of each chunk's last token.

        `deepstack` [tokens, levels, hidden] is added after the first layers. Only rank 0's has any
        image rows, and the ranks' sum hands them out.
        """
        add_norm = partial(
            self.kernels.add_norm, eps=self.spec.norm_eps, offset=self.spec.norm_offset
        )
        update, slots = None, inputs.slots
        for number, layer in enumerate(self.layers):
            x = layer.mixer.mix(add_norm(residual, update, layer.mixer_norm), inputs, cache)
            added = deepstack[:, number] if number < deepstack.shape[1] else None
            if layer is self.layers[-1] and len(inputs.attention.query_blocks):
                # From here on, nothing reads the other tokens.
                x, residual, slots = (
                    t.index_select(0, inputs.last_rows) for t in (x, residual, slots)
                )
                added = None if added is None else added[inputs.last_rows]
            update = self.group.sum(layer.mixer.out(x))
            update = layer.mlp(add_norm(residual, update, layer.mlp_norm), slots)
            update = self.group.sum(update if added is None else added + update)
            on_layer()
        return add_norm(residual, update, self.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [rows, vocab]."""
        return self.group.join_columns(self.head(hidden), [len(s.vocab) for s in self.shards])
