"""The description that shapes the one decoder and the one vision transformer.

A `tensors` map takes a role to the tensor's name in the checkpoint, with `{}` for the layer's
number. An optional part, such as a bias or a norm, exists exactly if its role is in the map.
`shapes.py` lists the roles.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from chiasm.models.vision import VisionSpec


@dataclass(frozen=True)
class Rope:
    theta: float
    # What each frequency is divided by.
    stretch: tuple[float, ...]
    # Multiplies cosines and sines.
    gain: float = 1.0
    # A sequence longer than `switch` uses `long_stretch`, at every position.
    switch: int | None = None
    long_stretch: tuple[float, ...] = ()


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
    rope: Rope
    max_positions: int
    # Whether the embedding stands in for an output head that is not stored.
    may_tie_head: bool
    tensors: Mapping[str, str]
    # Whether the layers' matrices are stored in 4 bits.
    awq: bool = False


@dataclass(frozen=True)
class ModelSpec:
    decoder: DecoderSpec
    vision: VisionSpec | None
    # The token that the chat template writes for an image, and that fills its spans.
    placeholder: str = ""
    # Tokens that end a turn if the vocabulary has them, besides those that the checkpoint names.
    stop_tokens: tuple[str, ...] = (
        "</s>",
        "<|end|>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|eot_id|>",
        "<|im_end|>",
    )
    # A built-in chat template, which takes the place of the checkpoint's Jinja one.
    template: str | None = None
    # Takes the place of that template's own default.
    system_message: str | None = None
    # Other spellings of tensor names, as (stored prefix, prefix in the maps).
    renames: tuple[tuple[str, str], ...] = ()

    @property
    def feature_width(self) -> int:
        """The values in one feature row."""
        return self.decoder.hidden

    def canonical_name(self, stored: str) -> str:
        for old, new in self.renames:
            if stored.startswith(old):
                return new + stored.removeprefix(old)
        return stored
