"""InternVL in its original layout (`InternVLChatModel`), as in most releases and fine-tunes."""

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import Config, UnsupportedError, activation, require
from chiasm.models.families.decoders import MODEL_TYPES, describe_decoder
from chiasm.models.families.internvl import MEAN, PLACEHOLDER, STD, InternVLSampler, InternVLTiler
from chiasm.models.spec import ModelSpec
from chiasm.models.tensors import module
from chiasm.models.vision import VisionSpec

_TOWER_DEFAULTS: Config = {
    "hidden_size": 3200,
    "num_hidden_layers": 48,
    "num_attention_heads": 25,
    "intermediate_size": 12800,
    "image_size": 224,
    "patch_size": 14,
    "qkv_bias": False,
    "qk_normalization": True,
    "norm_type": "rms_norm",
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu",
}


def describe(checkpoint: Checkpoint, config: Config) -> ModelSpec:
    if config.get("use_backbone_lora") or config.get("use_llm_lora"):
        raise UnsupportedError("LoRA adapters that are not merged into its weights")
    require(config, flash_mode=False, pad2square=False)
    language = config["llm_config"]
    architecture = language["architectures"][0]
    return ModelSpec(
        decoder=describe_decoder(
            language | {"model_type": MODEL_TYPES.get(architecture, architecture)},
            prefix="language_model.",
        ),
        vision=_describe_vision(config),
        placeholder=PLACEHOLDER,
        # The Jinja template beside the tokenizer is the base model's, not the one trained with.
        template=config["template"],
        system_message=config.get("system_message"),
    )


def _describe_vision(config: Config) -> VisionSpec:
    """preprocessor_config.json describes a centre crop that the model never uses."""
    tower = _TOWER_DEFAULTS | config["vision_config"]
    tile_px, patch_px, layers = tower["image_size"], tower["patch_size"], tower["num_hidden_layers"]
    require(tower, use_moe=False)
    require(config, force_image_size=tile_px)
    merge = round(1 / config.get("downsample_ratio", 0.5))
    dynamic = config.get("dynamic_image_size", False)
    return VisionSpec(
        tiler=InternVLTiler(
            tile_px,
            rows_per_tile=(tile_px // patch_px // merge) ** 2,
            min_tiles=config.get("min_dynamic_patch", 1),
            max_tiles=config.get("max_dynamic_patch", 6) if dynamic else 1,
            thumbnail=config.get("use_thumbnail", False),
        ),
        resize_filter="bicubic",
        mean=MEAN,
        std=STD,
        tile_px=tile_px,
        patch_px=patch_px,
        hidden=tower["hidden_size"],
        layers=layers,
        # The index counts the embeddings as entry 0.
        used_layers=config.get("select_layer", -1) % (layers + 1),
        heads=tower["num_attention_heads"],
        mlp=tower["intermediate_size"],
        rms_norm=tower["norm_type"] == "rms_norm",
        norm_eps=tower["layer_norm_eps"],
        activation=activation(tower["hidden_act"]),
        merge=merge,
        frame_sampler=InternVLSampler(tile_px),
        tensors=_vision_tensors(tower),
        by_column=config.get("ps_version", "v1") == "v1",
    )


def _vision_tensors(tower: Config) -> dict[str, str]:
    embeddings, layer = "vision_model.embeddings.", "vision_model.encoder.layers.{}."
    norm_bias = tower["norm_type"] != "rms_norm"
    tensors = {
        "class_token": embeddings + "class_embedding",
        "positions": embeddings + "position_embedding",
        **module("patches", embeddings + "patch_embedding"),
        **module("attention_norm", layer + "norm1", bias=norm_bias),
        **module("qkv", layer + "attn.qkv", bias=tower["qkv_bias"]),
        **module("out", layer + "attn.proj"),
        "attention_scale": layer + "ls1",
        **module("mlp_norm", layer + "norm2", bias=norm_bias),
        **module("up", layer + "mlp.fc1"),
        **module("down", layer + "mlp.fc2"),
        "mlp_scale": layer + "ls2",
        **module("projector_norm", "mlp1.0"),
        **module("projector_in", "mlp1.1"),
        **module("projector_out", "mlp1.3"),
    }
    if tower["qk_normalization"]:
        tensors |= {role: f"{layer}attn.{role}.weight" for role in ("q_norm", "k_norm")}
    return tensors
