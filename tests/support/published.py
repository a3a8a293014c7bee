"""Writes checkpoints as their publishers lay them out, from transformers' own modules.

Nothing here uses Chiasm, so a model and its files are independent evidence for the loader.
"""

import json
import re

import torch
import transformers as tf
from safetensors.torch import save_file

from benchmarks.checkpoint import awq_layer, roughen

_INTERNLM2 = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
_INTERN_VIT = {
    "vision_tower": "vision_model",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "encoder.layer.": "encoder.layers.",
    "attention.projection_layer": "attn.proj",
    "attention.": "attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}


def language_of(config):
    return config.get("llm_config") or config.get("text_config") or config


class Model(torch.nn.Module):
    """A config.json's model, in native parts: `decoder`, and `vision` unless it is text-only."""

    def __init__(self, config):
        super().__init__()
        self.config, self.layout = config, config["architectures"][0]
        # Every InternVL stores its output head, even one whose `llm_config` says that it is tied.
        language = _native_language(language_of(config), config.get("tie_word_embeddings", False))
        self.decoder = tf.AutoModelForCausalLM.from_config(language, dtype=torch.float32)
        self.vision = None
        if self.layout == "Phi3VForCausalLM":
            self.vision = _Phi3Vision(
                config["img_processor"]["image_dim_out"], language.hidden_size
            )
        elif self.layout.startswith("InternVL"):
            self.vision = tf.InternVLModel(_native_internvl(config, language))
            del self.vision.language_model
        self.eval().requires_grad_(False)

    def randomise(self):
        torch.manual_seed(0)
        roughen(self)
        for parameter in self.parameters():
            if parameter.ndim == 4 and len(parameter) > 1:
                parameter.normal_(0, 0.03)
            elif parameter.ndim == 3 and len(parameter) > 1:  # experts
                parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
        return self

    def tensors(self):
        """As published. An AWQ model's own weights become the rounded ones."""
        language = language_of(self.config)
        decoder = dict(self.decoder.named_parameters())
        if "quantization_config" in language:
            for name, weight in decoder.items():
                if name.endswith("_proj.weight") and not weight.is_meta:
                    decoder[name] = weight.clone()
                    weight.copy_(awq_layer(name, weight)[1])
        if language["architectures"] == ["InternLM2ForCausalLM"]:
            groups = language["num_key_value_heads"]
            decoder = _renamed(_fuse(decoder, "self_attn", "attention.wqkv", groups), _INTERNLM2)
        if "quantization_config" in language:
            for name in [n for n, t in decoder.items() if ".layers." in n and t.ndim == 2]:
                decoder |= awq_layer(name, decoder.pop(name))[0]
        vision = dict(self.vision.named_parameters()) if self.vision else {}
        if self.layout == "InternVLChatModel":
            vision = _renamed(_fuse(vision, "attention", "attention.qkv", 1), _INTERN_VIT)
        if self.layout.startswith("InternVL"):
            return _prefixed("language_model.", decoder) | vision
        # transformers 5 dropped the level `vision_model` from CLIP's names.
        vision = _renamed(vision, {"vision_model.": "", "processor.": "processor.vision_model."})
        return decoder | _prefixed("model.vision_embed_tokens.", vision)


class _Phi3Vision(torch.nn.Module):
    def __init__(self, width, columns):
        super().__init__()
        clip = tf.CLIPVisionConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=width // 64,
            num_hidden_layers=24,
            image_size=336,
            patch_size=14,
        )
        self.img_processor = tf.CLIPVisionModel(clip)
        self.glb_GN = torch.nn.Parameter(torch.zeros(1, 1, 4 * width))
        self.sub_GN = torch.nn.Parameter(torch.zeros(1, 1, 1, 4 * width))
        self.img_projection = torch.nn.Sequential(
            torch.nn.Linear(4 * width, columns), torch.nn.GELU(), torch.nn.Linear(columns, columns)
        )


def _native_language(config, tied):
    """InternLM2 is Llama, with its tensors rearranged."""
    kind = {"internlm2": "llama", "phi3_v": "phi3"}.get(config["model_type"], config["model_type"])
    keys = re.compile(r"_size$|^num_(hidden|attention|key)|^rope_|_embeddings$|_eps$|^head_dim$")
    keys = re.compile(keys.pattern + "|^num_experts|^norm_topk|^mlp_only")
    settings = {key: value for key, value in config.items() if keys.search(key)}
    if scaling := settings.get("rope_scaling"):
        rope_type = scaling.get("rope_type") or scaling["type"].replace("su", "longrope")
        settings["rope_scaling"] = {k: v for k, v in scaling.items() if k != "type"}
        settings["rope_scaling"]["rope_type"] = rope_type
    settings["tie_word_embeddings"] = tied
    tokens = dict(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    return tf.AutoConfig.for_model(kind, **settings, **tokens)


def _native_internvl(config, language):
    tower = config["vision_config"]
    same = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    vision = {key: tower[key] for key in [*same, "norm_type"]}
    vision["attention_bias"] = tower.get("qkv_bias", tower.get("attention_bias"))
    vision["use_qk_norm"] = tower.get("qk_normalization", tower.get("use_qk_norm"))
    stub = dict(model_type="llama", hidden_size=language.hidden_size, num_hidden_layers=0)
    return tf.InternVLConfig(
        vision_config=vision,
        text_config=stub | dict(vocab_size=8, num_attention_heads=1),
        vision_feature_layer=config.get("select_layer", -1),
    )


def _fuse(tensors, parent, fused, groups):
    """Joins q, k and v, each cut into `groups` equal parts, group after group."""
    tensors = dict(tensors)
    for name in [name for name in tensors if f"{parent}.q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        joined = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)
        tensors[name.replace(f"{parent}.q_proj", fused)] = joined
    return tensors


def _renamed(tensors, renames):
    for old, new in renames.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def _prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def save(folder, config, tensors, file="model.safetensors", shards=1):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    stem, suffix = file.split(".")
    weight_map = {}
    for shard in range(shards):
        name = f"{stem}-{shard + 1:05}-of-{shards:05}.{suffix}" if shards > 1 else file
        part = {key: tensors[key].detach() for key in list(tensors)[shard::shards]}
        (torch.save if suffix == "bin" else save_file)(part, folder / name)
        weight_map |= dict.fromkeys(part, name)
    if shards > 1:
        write_json(folder / f"{file}.index.json", {"weight_map": weight_map})


def write_json(path, content):
    path.write_text(json.dumps(content))
