"""The description that shapes the one decoder and the one vision transformer.

A `tensors` map takes a role to the tensor's name in the checkpoint, with `{}` for the layer's
number, and another for an expert's. An optional part, such as a bias or a norm, exists exactly if
its role is in the map. `shapes.py` lists the roles.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from chiasm.models.quantization import Quantization
from chiasm.models.vision import VisionSpec


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings. They turn a head's first 2 * len(stretch) channels."""

    theta: float
    # What each frequency is divided by.
    stretch: tuple[float, ...]
    # Multiplies cosines and sines.
    gain: float = 1.0
    # A sequence longer than `switch` uses `long_stretch`, at every position.
    switch: int | None = None
    long_stretch: tuple[float, ...] = ()
    # M-RoPE: how many frequencies follow time, height and width. Empty with one position axis.
    mrope_section: tuple[int, ...] = ()
    # Whether the axes take the frequencies in turn, or one section after another.
    mrope_interleaved: bool = False

    @property
    def axes(self) -> list[int]:
        """The position axis of each frequency, under M-RoPE."""
        section = self.mrope_section
        if self.mrope_interleaved:
            return [n % 3 if n < 3 * section[n % 3] else 0 for n in range(len(self.stretch))]
        return [axis for axis, count in enumerate(section) for _ in range(count)]


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet, which takes the place of attention in some layers."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts, which takes the place of the gated MLP in some layers."""

    layers: frozenset[int]
    count: int
    per_token: int
    width: int
    # Whether the chosen experts' probabilities are scaled to add up to 1.
    normalize: bool
    # Whether a gated MLP, of the decoder's `mlp` width, runs for every token beside them.
    shared: bool


@dataclass(frozen=True)
class DecoderSpec:
    """A pre-norm RMSNorm decoder. Each layer is a mixer and an MLP."""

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
    # What is added to each stored norm weight, apart from DeltaNet's.
    norm_offset: float = 0.0
    deltanet: DeltaNetSpec | None = None
    experts: ExpertsSpec | None = None
    quantization: Quantization | None = None
    # The multi-token prediction layer, as a decoder of its own, if it is to be loaded.
    mtp: "DecoderSpec | None" = None

    def has_deltanet(self, layer: int) -> bool:
        return self.deltanet is not None and layer in self.deltanet.layers

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers


@dataclass(frozen=True)
class ModelSpec:
    """Everything that Chiasm needs to know of a checkpoint, apart from its tokenizer."""

    decoder: DecoderSpec
    vision: VisionSpec | None
    # The token that the chat template writes for an image, and that fills its spans.
    placeholder: str = ""
    # The token at a video's feature rows, if that is another one.
    video_placeholder: str = ""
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
    # The default of --reasoning-parser. None leaves any reasoning in the answer's text.
    reasoning_parser: str | None = None
    # Stored tensors whose names begin like this are passed over.
    unused_prefixes: tuple[str, ...] = ("mtp.",)
    # Other spellings of tensor names, as (stored prefix, prefix in the maps).
    renames: tuple[tuple[str, str], ...] = ()

    @property
    def feature_width(self) -> int:
        """The values in a feature row: an embedding, and one more for each DeepStack level."""
        return self.decoder.hidden * (1 + (len(self.vision.deepstack) if self.vision else 0))

    def canonical_name(self, stored: str) -> str:
        for old, new in self.renames:
            if stored.startswith(old):
                return new + stored.removeprefix(old)
        return stored
