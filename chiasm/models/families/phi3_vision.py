"""Phi-3-vision (`Phi3VForCausalLM`): a CLIP tower, whose tiles are stitched back into one map."""

import math
from dataclasses import dataclass
from typing import ClassVar

from chiasm.core.generation import ImageLimits
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import Config, image_processor, require
from chiasm.models.families.decoders import describe_decoder
from chiasm.models.spec import ModelSpec
from chiasm.models.tensors import module
from chiasm.models.tiling import GRID_END, LINE_END, Run, TilePlan
from chiasm.models.vision import VisionSpec

_PLACEHOLDER = "<|image|>"
_TILE_PX = 336
# A tile gives a square of this many feature rows a side.
_SIDE = 12


@dataclass(frozen=True)
class StitchedPlan(TilePlan):
    """A plan whose feature rows run line by line across all tiles, with separator rows between."""

    def parts(self) -> list[list[Run]]:
        grid = range(self.tiles - 1)
        strips = [_lines(grid[n : n + self.grid_columns]) for n in grid[:: self.grid_columns]]
        return [*strips, [GRID_END, *_lines(range(len(grid), self.tiles))]]


def _lines(tiles: range) -> list[Run]:
    runs: list[Run] = []
    for start in range(0, _SIDE**2, _SIDE):
        runs += [*(Run(tile, start, start + _SIDE) for tile in tiles), LINE_END]
    return runs


@dataclass(frozen=True)
class Phi3Tiler:
    """A `Tiler` that scales the longer side to as many tiles as fit, and pads the shorter side."""

    limits: ClassVar = frozenset({"max_tiles"})

    max_tiles: int
    rows_per_tile: int = _SIDE**2

    def plan(self, width: int, height: int, limits: ImageLimits) -> TilePlan:
        most, ratio = limits.max_tiles or self.max_tiles, max(width, height) / min(width, height)
        along = max(n for n in range(1, most + 1) if n * math.ceil(n / ratio) <= most)
        longer = along * _TILE_PX
        shorter = max(1, int(longer / ratio))
        across = math.ceil(shorter / _TILE_PX)
        if width >= height:
            return StitchedPlan(along, across, ((longer, shorter),), 1, self.rows_per_tile)
        # Training turned such a picture on its side, which resizes its height first.
        resizes = ((width, longer), (shorter, longer))
        return StitchedPlan(across, along, resizes, 2, self.rows_per_tile)

    def layout(self, plan: TilePlan) -> tuple[str, list[int]]:
        # The model's processor tokenizes the text after each image anew, with a BOS.
        return f"{_PLACEHOLDER}<s>", [plan.rows]


def describe(checkpoint: Checkpoint, config: Config) -> ModelSpec:
    return ModelSpec(
        decoder=describe_decoder(config | {"model_type": "phi3"}),
        vision=_describe_vision(config, image_processor(checkpoint)),
        placeholder=_PLACEHOLDER,
        template="phi3-vision",
    )


def _describe_vision(config: Config, processor: Config) -> VisionSpec:
    """The config names CLIP-L/14-336, and states only its width."""
    tower, stitching = config["img_processor"], config["embd_layer"]
    require(tower, model_name="openai/clip-vit-large-patch14-336", layer_idx=-2)
    require(tower, type_feature="patch", num_img_tokens=_SIDE**2)
    require(stitching, hd_transform_order="sub_glb", projection_cls="mlp")
    require(stitching, use_hd_transform=True, with_learnable_separator=True)
    hidden = tower["image_dim_out"]
    return VisionSpec(
        tiler=Phi3Tiler(processor.get("num_crops", 16)),
        resize_filter="bilinear",
        mean=tuple(processor.get("image_mean", (0.48145466, 0.4578275, 0.40821073))),
        std=tuple(processor.get("image_std", (0.26862954, 0.26130258, 0.27577711))),
        tile_px=_TILE_PX,
        patch_px=14,
        hidden=hidden,
        layers=24,
        used_layers=23,
        heads=hidden // 64,
        mlp=4 * hidden,
        rms_norm=False,
        norm_eps=1e-5,
        activation="quick_gelu",
        merge=2,
        tensors=_vision_tensors(),
        raw_thumbnail=True,
    )


def _vision_tensors() -> dict[str, str]:
    root = "model.vision_embed_tokens."
    tower = root + "img_processor.vision_model."
    layer = tower + "encoder.layers.{}."
    return {
        "class_token": tower + "embeddings.class_embedding",
        "positions": tower + "embeddings.position_embedding.weight",
        "patches": tower + "embeddings.patch_embedding.weight",
        **module("first_norm", tower + "pre_layrnorm"),
        **module("attention_norm", layer + "layer_norm1"),
        **module("q", layer + "self_attn.q_proj"),
        **module("k", layer + "self_attn.k_proj"),
        **module("v", layer + "self_attn.v_proj"),
        **module("out", layer + "self_attn.out_proj"),
        **module("mlp_norm", layer + "layer_norm2"),
        **module("up", layer + "mlp.fc1"),
        **module("down", layer + "mlp.fc2"),
        **module("unused_norm", tower + "post_layernorm"),
        "line_end": root + "sub_GN",
        "grid_end": root + "glb_GN",
        **module("projector_in", root + "img_projection.0"),
        **module("projector_out", root + "img_projection.2"),
    }
