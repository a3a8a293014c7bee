"""The Qwen vision-language models: Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from chiasm.core.errors import ChiasmError, Code
from chiasm.core.generation import ImageLimits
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
from chiasm.models.families.qwen_video import (
    PLACEHOLDER,
    Qwen2Sampler,
    Qwen3Sampler,
    pixel_limits,
    smart_resize,
)
from chiasm.models.spec import ModelSpec
from chiasm.models.tensors import module
from chiasm.models.tiling import MAX_RESIZED_PIXELS, TilePlan
from chiasm.models.vision import VisionSpec

# Qwen's processors refuse a picture whose sides differ by more than this factor.
_MAX_ASPECT_RATIO = 200
_TOWER = "model.visual."
_LAYER = _TOWER + "blocks.{}."
_BODY = "model.language_model."
# The first that matches applies. Older checkpoints have `visual.` and `model.` at the top level.
_RENAMES = ((_TOWER, _TOWER), (_BODY, _BODY), ("visual.", _TOWER), ("model.", _BODY))

# What transformers' classes fill in for an absent key.
_PROCESSOR_DEFAULTS: Config = {
    "resample": 3,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_MIN_PIXELS, _MAX_PIXELS = 56 * 56, 28 * 28 * 1280
_TOWER_DEFAULTS: Config = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN2_DEFAULTS: Config = {
    "depth": 32,
    "embed_dim": 1280,
    "mlp_ratio": 4,
    "hidden_act": "quick_gelu",
    "patch_size": 14,
}
_QWEN2_5_DEFAULTS: Config = {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "patch_size": 14,
    "window_size": 112,
    "tokens_per_second": 4,
    "fullatt_block_indexes": (7, 15, 23, 31),
}
_QWEN3_DEFAULTS: Config = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
}


@dataclass(frozen=True)
class QwenTiler:
    """A `Tiler` that makes the whole picture one tile, as near its own size as the limits allow."""

    limits: ClassVar = frozenset({"min_pixels", "max_pixels"})

    # One feature row stands for a square of this many pixels a side.
    square_px: int
    min_pixels: int
    max_pixels: int

    def plan(self, width: int, height: int, limits: ImageLimits) -> TilePlan:
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise ChiasmError(
                Code.INVALID_IMAGE,
                f"it is {width}×{height}, and this model reads no picture that is over "
                f"{_MAX_ASPECT_RATIO} times as long as it is wide. Cut it into parts.",
            )
        least, most = limits.min_pixels or self.min_pixels, limits.max_pixels or self.max_pixels
        size = smart_resize((width, height), self.square_px, least, most)
        across, down = (length // self.square_px for length in size)
        if math.prod(size) > MAX_RESIZED_PIXELS:
            setting = "min_pixels" if least > width * height else "max_pixels"
            raise ChiasmError(
                Code.INVALID_REQUEST,
                f"it would be resized to {size[0]}×{size[1]}, and the limit is "
                f"{MAX_RESIZED_PIXELS} pixels. Lower {setting}.",
                setting,
            )
        return TilePlan(1, 1, (size,), None, across * down, row_grid=(1, down, across))

    def layout(self, plan: TilePlan) -> tuple[str, list[int]]:
        # The chat template writes the markers on either side.
        return PLACEHOLDER, [plan.rows]


def _describe(
    checkpoint: Checkpoint,
    config: Config,
    *,
    decoder_type: str,
    describe_tower: Callable[[Config, Config, Config], VisionSpec],
    reasoning_parser: str | None = None,
) -> ModelSpec:
    # Older configs are flat. Where a config has both forms, transformers reads the nested one.
    text = config.get("text_config") or config
    tied = bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    text = text | {"model_type": decoder_type, "tie_word_embeddings": tied}
    return ModelSpec(
        decoder=describe_decoder(text, body=_BODY),
        vision=describe_tower(
            config["vision_config"], image_processor(checkpoint), video_processor(checkpoint)
        ),
        placeholder=PLACEHOLDER,
        video_placeholder="<|video_pad|>",
        renames=_RENAMES,
        reasoning_parser=reasoning_parser,
    )


def _qwen2_tower(tower: Config, processor: Config, video: Config) -> VisionSpec:
    tower = _QWEN2_DEFAULTS | tower
    # In this config `hidden_size` is the decoder's.
    hidden = tower["embed_dim"]
    tower |= {"hidden_size": hidden, "intermediate_size": int(hidden * tower["mlp_ratio"])}
    tensors = {
        **module("up", _LAYER + "mlp.fc1"),
        **module("down", _LAYER + "mlp.fc2"),
        **_qwen2_merger(norm_bias=True),
    }
    spec = _tower(tower, processor, tensors)
    settings = Qwen2Sampler.settings(video, spec.square_px, spec.patch_frames)
    return replace(spec, frame_sampler=Qwen2Sampler(**settings, positions_per_s=None))


def _qwen2_5_tower(tower: Config, processor: Config, video: Config) -> VisionSpec:
    require(tower, hidden_act="silu")
    tower = _QWEN2_5_DEFAULTS | tower
    tensors = _qwen2_merger(norm_bias=False)
    for role in ("gate", "up", "down"):
        tensors |= module(role, f"{_LAYER}mlp.{role}_proj")
    spec = _tower(tower, processor, tensors, rms_norm=True)
    if not (window_side := tower["window_size"] // spec.square_px):
        raise UnsupportedError(f"window_size = {tower['window_size']}")
    windowed = frozenset(range(spec.layers)) - set(tower["fullatt_block_indexes"])
    settings = Qwen2Sampler.settings(video, spec.square_px, spec.patch_frames)
    sampler = Qwen2Sampler(**settings, positions_per_s=tower["tokens_per_second"])
    return replace(spec, window_side=window_side, windowed_layers=windowed, frame_sampler=sampler)


def _qwen2_merger(*, norm_bias: bool) -> dict[str, str]:
    return {
        **module("final_norm", _TOWER + "merger.ln_q", bias=norm_bias),
        **module("projector_in", _TOWER + "merger.mlp.0"),
        **module("projector_out", _TOWER + "merger.mlp.2"),
    }


def _qwen3_tower(tower: Config, processor: Config, video: Config) -> VisionSpec:
    tower = _QWEN3_DEFAULTS | tower
    deepstack = tuple(sorted(tower["deepstack_visual_indexes"]))
    if list(deepstack) != [n for n in tower["deepstack_visual_indexes"] if n < tower["depth"]]:
        raise UnsupportedError(f"deepstack_visual_indexes = {tower['deepstack_visual_indexes']}")
    level = _TOWER + "deepstack_merger_list.{}."
    tensors = {
        "positions": _TOWER + "pos_embed.weight",
        **module("patches", _TOWER + "patch_embed.proj"),
        **module("up", _LAYER + "mlp.linear_fc1"),
        **module("down", _LAYER + "mlp.linear_fc2"),
        **module("final_norm", _TOWER + "merger.norm"),
        **module("projector_in", _TOWER + "merger.linear_fc1"),
        **module("projector_out", _TOWER + "merger.linear_fc2"),
        **module("deepstack_norm", level + "norm"),
        **module("deepstack_in", level + "linear_fc1"),
        **module("deepstack_out", level + "linear_fc2"),
    }
    spec = _tower(tower, processor, tensors)
    sampler = Qwen3Sampler(**Qwen3Sampler.settings(video, spec.square_px, spec.patch_frames))
    return replace(
        spec, deepstack=deepstack, positions=tower["num_position_embeddings"], frame_sampler=sampler
    )


def _qwen3_5_tower(tower: Config, processor: Config, video: Config) -> VisionSpec:
    """Qwen3-VL's tower. transformers gives it no DeepStack, whatever the config says."""
    return _qwen3_tower(tower | {"deepstack_visual_indexes": ()}, processor, video)


def _tower(
    tower: Config, processor: Config, tensors: dict[str, str], *, rms_norm: bool = False
) -> VisionSpec:
    """What the generations share. `tensors` holds the names in which they differ."""
    tower, processor = _TOWER_DEFAULTS | tower, _PROCESSOR_DEFAULTS | processor
    patch_px, merge = side(tower["patch_size"]), tower["spatial_merge_size"]
    frames, rope = tower["temporal_patch_size"], tower.get("rope_parameters") or {}
    require(tower, in_channels=3, in_chans=3)
    require(rope, rope_type="axial")
    require(processor, patch_size=patch_px, merge_size=merge, temporal_patch_size=frames)
    return VisionSpec(
        tiler=QwenTiler(patch_px * merge, *pixel_limits(processor, _MIN_PIXELS, _MAX_PIXELS)),
        resize_filter=resize_filter(processor["resample"]),
        mean=tuple(processor["image_mean"]),
        std=tuple(processor["image_std"]),
        tile_px=None,
        patch_px=patch_px,
        hidden=tower["hidden_size"],
        layers=tower["depth"],
        used_layers=tower["depth"],
        heads=tower["num_heads"],
        mlp=tower["intermediate_size"],
        rms_norm=rms_norm,
        norm_eps=1e-6,
        activation=None if "gate" in tensors else activation(tower["hidden_act"]),
        merge=merge,
        tensors={
            "patches": _TOWER + "patch_embed.proj.weight",
            **module("attention_norm", _LAYER + "norm1", bias=not rms_norm),
            **module("qkv", _LAYER + "attn.qkv"),
            **module("out", _LAYER + "attn.proj"),
            **module("mlp_norm", _LAYER + "norm2", bias=not rms_norm),
            **tensors,
        },
        patch_frames=frames,
        rope_theta=rope.get("rope_theta", 10_000.0),
    )


_qwen3 = partial(_describe, describe_tower=_qwen3_tower, reasoning_parser="qwen3")
_qwen3_5 = partial(_describe, describe_tower=_qwen3_5_tower, reasoning_parser="qwen3")

FAMILIES: dict[str, Callable[[Checkpoint, Config], ModelSpec]] = {
    "Qwen2VLForConditionalGeneration": partial(
        _describe, decoder_type="qwen2_vl_text", describe_tower=_qwen2_tower
    ),
    "Qwen2_5_VLForConditionalGeneration": partial(
        _describe, decoder_type="qwen2_5_vl_text", describe_tower=_qwen2_5_tower
    ),
    "Qwen3VLForConditionalGeneration": partial(_qwen3, decoder_type="qwen3_vl_text"),
    "Qwen3VLMoeForConditionalGeneration": partial(_qwen3, decoder_type="qwen3_vl_moe_text"),
    "Qwen3_5ForConditionalGeneration": partial(_qwen3_5, decoder_type="qwen3_5_text"),
    "Qwen3_5MoeForConditionalGeneration": partial(_qwen3_5, decoder_type="qwen3_5_moe_text"),
}
