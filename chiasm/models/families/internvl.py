"""InternVL in the transformers layout (`InternVLForConditionalGeneration`)."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from chiasm.core.generation import ImageLimits
from chiasm.core.media import VideoInfo
from chiasm.core.media.limits import MAX_FRAMES
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import (
    Config,
    UnsupportedError,
    activation,
    image_processor,
    require,
    resize_filter,
    side,
    video_processor,
)
from chiasm.models.families.decoders import describe_decoder
from chiasm.models.spec import ModelSpec
from chiasm.models.tensors import module
from chiasm.models.tiling import TilePlan
from chiasm.models.video import VideoPlan
from chiasm.models.vision import VisionSpec

PLACEHOLDER = "<IMG_CONTEXT>"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DEFAULT_FRAMES = 32
_TOWER_DEFAULTS: Config = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "image_size": 448,
    "patch_size": 14,
    "attention_bias": False,
    "use_qk_norm": False,
    "norm_type": "layer_norm",
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu",
}


@dataclass(frozen=True)
class InternVLTiler:
    """A `Tiler` that stretches the picture over the grid whose shape is closest to its own."""

    limits: ClassVar = frozenset({"max_tiles"})

    tile_px: int
    rows_per_tile: int
    min_tiles: int
    max_tiles: int
    thumbnail: bool = True

    def plan(self, width: int, height: int, limits: ImageLimits) -> TilePlan:
        most = limits.max_tiles or self.max_tiles
        best, least_error = (1, 1), math.inf
        for columns, rows in _grids(min(self.min_tiles, most), most):
            error = abs(width / height - columns / rows)
            # Of equally good grids a larger one wins, if the picture fills over half of it.
            fills = 2 * width * height > self.tile_px**2 * columns * rows
            if error < least_error or (error == least_error and fills):
                best, least_error = (columns, rows), error
        columns, rows = best
        canvas = (columns * self.tile_px, rows * self.tile_px)
        thumbnail_after = 0 if self.thumbnail and best != (1, 1) else None
        return TilePlan(columns, rows, (canvas,), thumbnail_after, self.rows_per_tile)

    def layout(self, plan: TilePlan) -> tuple[str, list[int]]:
        return f"<img>{PLACEHOLDER}</img>", [plan.rows]


@dataclass(frozen=True)
class InternVLSampler:
    """A `FrameSampler` that cuts the video into equal parts, and takes the middle frame of each."""

    tile_px: int
    # The checkpoint's count and rate. Most have neither, and get the count of InternVL's examples.
    frames: int | None = None
    fps: float | None = None

    def plan(
        self, video: VideoInfo, limits: ImageLimits, fps: float | None, max_frames: int | None
    ) -> VideoPlan:
        count = max_frames or self.frames or _DEFAULT_FRAMES
        if rate := fps or (None if self.frames else self.fps):
            count = min(max(1, int(video.frames / video.fps * rate)), max_frames or MAX_FRAMES)
        step = video.frames / (count := min(count, video.frames))
        # transformers computes them in float32.
        patches: list[tuple[int, ...]] = [
            (int(np.float32(step / 2 + n * step)),) for n in range(count)
        ]
        text = "\n".join(f"Frame{n + 1}: <img>{PLACEHOLDER}</img>" for n in range(count))
        return VideoPlan((self.tile_px, self.tile_px), patches, text)


@functools.cache
def _grids(least: int, most: int) -> list[tuple[int, int]]:
    grids = [(c, r) for c in range(1, most + 1) for r in range(1, most // c + 1) if c * r >= least]
    return sorted(grids, key=math.prod)


def describe(checkpoint: Checkpoint, config: Config) -> ModelSpec:
    return ModelSpec(
        decoder=describe_decoder(
            {"model_type": "qwen2"}
            | config["text_config"]
            | {"tie_word_embeddings": config.get("tie_word_embeddings", True)},
            prefix="language_model.",
        ),
        vision=_describe_vision(config, image_processor(checkpoint), video_processor(checkpoint)),
        placeholder=PLACEHOLDER,
        renames=(
            ("model.language_model.", "language_model.model."),
            ("model.", ""),
            ("lm_head.", "language_model.lm_head."),
        ),
    )


def _describe_vision(config: Config, processor: Config, video: Config) -> VisionSpec:
    tower = _TOWER_DEFAULTS | config["vision_config"]
    require(config, vision_feature_select_strategy="default", projector_hidden_act="gelu")
    require(tower, use_mean_pooling=True, use_absolute_position_embeddings=True)
    tile_px, patch_px = side(tower["image_size"]), side(tower["patch_size"])
    if side(processor.get("size", tile_px)) != tile_px:
        raise UnsupportedError(f"tiles of {processor['size']} for a tower of {tile_px} pixels")
    merge = round(1 / config.get("downsample_ratio", 0.5))
    layers = tower["num_hidden_layers"]
    return VisionSpec(
        tiler=InternVLTiler(
            tile_px,
            rows_per_tile=(tile_px // patch_px // merge) ** 2,
            min_tiles=processor.get("min_patches", 1),
            max_tiles=processor.get("max_patches", 12),
        ),
        resize_filter=resize_filter(processor.get("resample", 3)),
        mean=tuple(processor.get("image_mean", MEAN)),
        std=tuple(processor.get("image_std", STD)),
        tile_px=tile_px,
        patch_px=patch_px,
        hidden=tower["hidden_size"],
        layers=layers,
        # The index counts the embeddings as entry 0.
        used_layers=config.get("vision_feature_layer", -1) % (layers + 1),
        heads=tower["num_attention_heads"],
        mlp=tower["intermediate_size"],
        rms_norm=tower["norm_type"] == "rms_norm",
        norm_eps=tower["layer_norm_eps"],
        activation=activation(tower["hidden_act"]),
        merge=merge,
        tensors=_vision_tensors(tower),
        frame_sampler=InternVLSampler(tile_px, video.get("num_frames"), video.get("fps")),
    )


def _vision_tensors(tower: Config) -> dict[str, str]:
    embeddings, layer = "vision_tower.embeddings.", "vision_tower.encoder.layer.{}."
    norm_bias = tower["norm_type"] != "rms_norm"
    tensors = {
        "class_token": embeddings + "cls_token",
        "positions": embeddings + "position_embeddings",
        **module("patches", embeddings + "patch_embeddings.projection"),
        **module("attention_norm", layer + "layernorm_before", bias=norm_bias),
        **module("out", layer + "attention.projection_layer"),
        "attention_scale": layer + "lambda_1",
        **module("mlp_norm", layer + "layernorm_after", bias=norm_bias),
        **module("up", layer + "mlp.fc1"),
        **module("down", layer + "mlp.fc2"),
        "mlp_scale": layer + "lambda_2",
        **module("projector_norm", "multi_modal_projector.layer_norm"),
        **module("projector_in", "multi_modal_projector.linear_1"),
        **module("projector_out", "multi_modal_projector.linear_2"),
    }
    for role in "qkv":
        tensors |= module(role, f"{layer}attention.{role}_proj", bias=tower["attention_bias"])
    if tower["use_qk_norm"]:
        tensors |= {role: f"{layer}attention.{role}.weight" for role in ("q_norm", "k_norm")}
    return tensors
