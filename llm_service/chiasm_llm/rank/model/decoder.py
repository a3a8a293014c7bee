"""The decoder's equations, over one rank's slice of the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from chiasm.models import DecoderSpec
from chiasm.planning.sharding import Shard
from chiasm_kernels import AdapterSelection, Kernels, Linear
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


class Activations(NamedTuple):
    """The buffers that hold a row for each token of a step."""

    # fp32. It begins as the embeddings.
    residual: Tensor
    # fp32 [tokens, levels, hidden], added after the first layers. Only rank 0's has any image rows,
    # and the ranks' sum hands them out.
    deepstack: Tensor
    # What the last layer's `mix` returned.
    mixed: Tensor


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
    # None without LoRA adapters.
    adapters: AdapterSelection | None = None
    mtp: "Mtp | None" = None

    @property
    def shard(self) -> Shard:
        return self.shards[self.group.rank]

    @property
    def last_mixer_width(self) -> int:
        """The channels that the last layer's `mix` returns."""
        spec = self.spec
        if spec.deltanet and spec.has_deltanet(spec.layers - 1):
            return len(self.shard.value_heads) * spec.deltanet.value_size
        return len(self.shard.heads) * spec.head_size

    def forward(
        self, rows: Activations, inputs: Inputs, cache: Cache, on_layer: Callable[[], None]
    ) -> Tensor:
        """Returns the final hidden state of `last_rows`, or of all rows if all chunks decode."""
        residual, update = rows.residual, None
        self._select_adapters(inputs.adapter_ids)
        for number, layer in enumerate(self.layers):
            x = layer.mixer.mix(self._add_norm(residual, update, layer.mixer_norm), inputs, cache)
            on_layer()
            if layer is self.layers[-1] and len(inputs.attention.query_blocks):
                # From here on tokens do not meet, and only a scored prompt needs the others.
                rows.mixed.copy_(x)
                return self.finish(rows, inputs, inputs.last_rows)
            update = self._after_mix(number, x, residual, rows.deepstack, inputs.slots)
        return self._add_norm(residual, update, self.final_norm)

    def finish(self, rows: Activations, inputs: Inputs, wanted: Tensor) -> Tensor:
        """The final hidden state of any rows of the last step, if that had a prefill chunk."""
        if self.adapters:
            self._select_adapters(inputs.adapter_ids.index_select(0, wanted))
        x, residual, slots = (
            tensor.index_select(0, wanted) for tensor in (rows.mixed, rows.residual, inputs.slots)
        )
        has_level = rows.deepstack.shape[1] >= len(self.layers)
        deepstack = rows.deepstack[wanted] if has_level else rows.deepstack
        update = self._after_mix(len(self.layers) - 1, x, residual, deepstack, slots)
        return self._add_norm(residual, update, self.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [rows, vocab]."""
        return self.group.join_columns(self.head(hidden), [len(s.vocab) for s in self.shards])

    def _after_mix(
        self, number: int, x: Tensor, residual: Tensor, deepstack: Tensor, slots: Tensor
    ) -> Tensor:
        """The rest of a layer. Returns its last update, which the next norm adds."""
        layer = self.layers[number]
        update = self.group.sum(layer.mixer.out(x))
        update = layer.mlp(self._add_norm(residual, update, layer.mlp_norm), slots)
        if number < deepstack.shape[1]:
            update = deepstack[:, number] + update
        return self.group.sum(update)

    def _add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        spec = self.spec
        return self.kernels.add_norm(
            residual, update, weight, spec.norm_eps, offset=spec.norm_offset
        )

    def _select_adapters(self, ids: Tensor) -> None:
        if self.adapters:
            self.adapters.ids = ids


@dataclass(frozen=True)
class Mtp:
    """The multi-token prediction layer.

    From the model's final hidden state at a position and the token after it, it predicts the next
    token but one. Its own result can then stand in for the model's, to predict further.
    """

    embedding_norm: Tensor
    hidden_norm: Tensor
    join: Linear
    # Of one attention layer, with its own keys and values in the cache.
    decoder: Decoder

    def forward(
        self, embeddings: Tensor, hidden: Tensor, rows: Activations, inputs: Inputs, cache: Cache
    ) -> Tensor:
        """As `Decoder.forward`. `embeddings` are fp32, and those of each row's next token."""
        decoder = self.decoder
        halves = [
            decoder._add_norm(embeddings, None, self.embedding_norm),
            decoder._add_norm(hidden.float(), None, self.hidden_norm),
        ]
        rows.residual.copy_(self.join(torch.cat(halves, 1)))
        return decoder.forward(rows, inputs, cache, lambda: None)
