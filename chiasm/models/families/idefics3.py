"""SmolVLM and its relatives (`Idefics3ForConditionalGeneration`)."""

import math
from dataclasses import dataclass
from typing import ClassVar

from chiasm.core.generation import ImageLimits
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import (
    Config,
    UnsupportedError,
    activation,
    image_processor,
    resize_filter,
    side,
)
from chiasm.models.families.decoders import describe_decoder
from chiasm.models.spec import ModelSpec
from chiasm.models.tensors import module
from chiasm.models.tiling import TilePlan
from chiasm.models.vision import VisionSpec

_PLACEHOLDER = "<image>"
_FENCE = "<fake_token_around_image>"
_TOWER_DEFAULTS: Config = {
    "hidden_size": 1152,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "intermediate_size": 3072,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


@dataclass(frozen=True)
class Idefics3Tiler:
    """A `Tiler` that scales the longer side to `longest_px`, then stretches to whole tiles."""

    limits: ClassVar = frozenset({"max_tiles"})

    tile_px: int
    rows_per_tile: int
    longest_px: int
    split: bool

    def plan(self, width: int, height: int, limits: ImageLimits) -> TilePlan:
        longest_px = self.longest_px
        while True:
            scaled = _scale(width, height, longest_px)
            columns, rows = self._grid(*scaled) if self.split else (1, 1)
            if not limits.max_tiles or columns * rows <= limits.max_tiles:
                break
            longest_px = (max(columns, rows) - 1) * self.tile_px
        canvas = (columns * self.tile_px, rows * self.tile_px)
        thumbnail_after = 2 if columns * rows > 1 else None
        return TilePlan(columns, rows, (scaled, canvas), thumbnail_after, self.rows_per_tile)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        ratio = width / height
        if width >= height:
            columns = math.ceil(width / self.tile_px)
            return columns, max(1, math.ceil(int(columns * self.tile_px / ratio) / self.tile_px))
        rows = math.ceil(height / self.tile_px)
        return max(1, math.ceil(int(rows * self.tile_px * ratio) / self.tile_px)), rows

    def layout(self, plan: TilePlan) -> tuple[str, list[int]]:
        text = ""
        if plan.tiles > 1:
            for row in range(1, plan.grid_rows + 1):
                for column in range(1, plan.grid_columns + 1):
                    text += f"{_FENCE}<row_{row}_col_{column}>{_PLACEHOLDER}"
                text += "\n"
            text += "\n"
        text += f"{_FENCE}<global-img>{_PLACEHOLDER}{_FENCE}"
        return text, [self.rows_per_tile] * plan.tiles


def _scale(width: int, height: int, longest_px: int) -> tuple[int, int]:
    """The shorter side is rounded down, then up to an even number, as in training."""
    ratio = width / height
    shorter = int(longest_px / ratio) if width >= height else int(longest_px * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (longest_px, shorter) if width >= height else (shorter, longest_px)


def describe(checkpoint: Checkpoint, config: Config) -> ModelSpec:
    return ModelSpec(
        decoder=describe_decoder(
            {"model_type": "llama"}
            | config["text_config"]
            | {"tie_word_embeddings": config.get("tie_word_embeddings", False)},
            body="model.text_model.",
        ),
        vision=_describe_vision(config, image_processor(checkpoint)),
        placeholder=_PLACEHOLDER,
        stop_tokens=("<end_of_utterance>",),
    )


def _describe_vision(config: Config, processor: Config) -> VisionSpec:
    tower = _TOWER_DEFAULTS | config["vision_config"]
    tile_px, patch_px, merge = tower["image_size"], tower["patch_size"], config["scale_factor"]
    if side(processor.get("max_image_size", tile_px)) != tile_px:
        raise UnsupportedError(
            f"tiles of {processor['max_image_size']} for a tower of {tile_px} pixels"
        )
    return VisionSpec(
        tiler=Idefics3Tiler(
            tile_px,
            rows_per_tile=(tile_px // patch_px // merge) ** 2,
            longest_px=side(processor.get("size", 4 * tile_px)),
            split=processor.get("do_image_splitting", True),
        ),
        resize_filter=resize_filter(processor.get("resample", 1)),
        mean=tuple(processor.get("image_mean", (0.5, 0.5, 0.5))),
        std=tuple(processor.get("image_std", (0.5, 0.5, 0.5))),
        tile_px=tile_px,
        patch_px=patch_px,
        hidden=tower["hidden_size"],
        layers=tower["num_hidden_layers"],
        used_layers=tower["num_hidden_layers"],
        heads=tower["num_attention_heads"],
        mlp=tower["intermediate_size"],
        rms_norm=False,
        norm_eps=tower["layer_norm_eps"],
        activation=activation(tower["hidden_act"]),
        merge=merge,
        tensors=_vision_tensors(),
    )


def _vision_tensors() -> dict[str, str]:
    tower = "model.vision_model."
    layer = tower + "encoder.layers.{}."
    return {
        "positions": tower + "embeddings.position_embedding.weight",
        **module("patches", tower + "embeddings.patch_embedding"),
        **module("attention_norm", layer + "layer_norm1"),
        **module("q", layer + "self_attn.q_proj"),
        **module("k", layer + "self_attn.k_proj"),
        **module("v", layer + "self_attn.v_proj"),
        **module("out", layer + "self_attn.out_proj"),
        **module("mlp_norm", layer + "layer_norm2"),
        **module("up", layer + "mlp.fc1"),
        **module("down", layer + "mlp.fc2"),
        **module("final_norm", tower + "post_layernorm"),
        "projector_in": "model.connector.modality_projection.proj.weight",
    }
