"""The description that shapes the one decoder and the one vision transformer.

A `tensors` map takes a role to the tensor's name in the checkpoint, with `{}` for the layer's
number. An optional part, such as a bias or a norm, exists exactly if its role is in the map.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from chiasm.models.tiling import Tiler

Activation = Literal["gelu", "gelu_tanh"]
Filter = Literal["bilinear", "bicubic", "lanczos"]


@dataclass(frozen=True)
class DecoderSpec:
    """A pre-norm RMSNorm decoder with rotate-half RoPE and a SiLU-gated MLP."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocab: int
    norm_eps: float
    rope_theta: float
    max_positions: int
    # Whether the embedding stands in for an output head that is not stored.
    may_tie_head: bool
    tensors: Mapping[str, str]
    # A sequence longer than this uses other angles at every position. They follow the first ones
    # in the table of angles, from this row on.
    rope_switch: int | None = None


@dataclass(frozen=True)
class VisionSpec:
    """A pre-norm vision transformer, a merge of neighbouring patches, and a projector."""

    tiler: Tiler
    resize_filter: Filter
    mean: tuple[float, ...]
    std: tuple[float, ...]
    tile_px: int
    patch_px: int
    hidden: int
    layers: int
    # The features are the output of this many layers.
    used_layers: int
    heads: int
    mlp: int
    rms_norm: bool
    norm_eps: float
    activation: Activation
    # A square of `merge` patches a side becomes one feature row.
    merge: int
    tensors: Mapping[str, str]


@dataclass(frozen=True)
class ModelSpec:
    decoder: DecoderSpec
    vision: VisionSpec | None
    # The token that the chat template writes for an image, and that fills its spans.
    placeholder: str = ""
    # Tokens that end a turn, besides those that the checkpoint's own files name.
    stop_tokens: tuple[str, ...] = ()
    # Other spellings of tensor names, as (stored prefix, prefix in the maps).
    renames: tuple[tuple[str, str], ...] = ()

    def canonical_name(self, stored: str) -> str:
        for old, new in self.renames:
            if stored.startswith(old):
                return new + stored.removeprefix(old)
        return stored

    def tensor_names(self) -> tuple[set[str], set[str]]:
        """The tensors that a checkpoint must hold, and those that it may."""
        names = {
            name.format(layer)
            for part in (self.decoder, self.vision)
            if part is not None
            for name in part.tensors.values()
            for layer in range(part.layers)
        }
        optional = {self.decoder.tensors["head"]} if self.decoder.may_tie_head else set()
        return names - optional, optional


def module(role: str, name: str, *, bias: bool = True) -> dict[str, str]:
    """The entries of a tensor map for a linear layer or a norm."""
    return {role: f"{name}.weight"} | ({f"{role}.bias": f"{name}.bias"} if bias else {})
