"""config.json files: the published ones, and others built from published sizes."""

import json
from pathlib import Path

import pytest

from benchmarks.checkpoint import AWQ

_SHARED = Path(__file__).parents[3] / "shared" / "models"


def shared(name):
    """Other people's configs and tokenizers are kept beside the repository, not in it."""
    if not (_SHARED / name).exists():
        pytest.skip(f"needs ../shared/models/{name}")
    return _SHARED / name


def published(name):
    return json.loads(shared(f"configs/{name}.json").read_text())


def decoder(kind, hidden, layers, heads, kv_heads, mlp, vocab, **more):
    return {
        "architectures": [f"{kind}ForCausalLM"],
        "model_type": kind.lower(),
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_position_embeddings": 8192,
        **({"bias": False} if kind == "InternLM2" else {}),
        **more,
    }


def tower(hidden, layers, heads, large):
    """InternViT: `large` has the 6B's norms, else the 300M's."""
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": 4 * hidden,
        "image_size": 448,
        "patch_size": 14,
        "norm_type": "rms_norm" if large else "layer_norm",
        "qk_normalization": large,
        "qkv_bias": not large,
    }


def internvl(language, vision, template, **more):
    return {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "llm_config": language,
        "vision_config": vision,
        "template": template,
        "ps_version": "v2",
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": 12,
        **more,
    }


def awq(config):
    if "llm_config" in config:
        return config | {"llm_config": awq(config["llm_config"])}
    return config | {"quantization_config": AWQ}


def dynamic(factor):
    return {"rope_scaling": {"type": "dynamic", "factor": factor}}


# Unverified: no copy of these checkpoints' own configs was to be had.
_VIT_6B = tower(3200, 45, 25, large=True)
_20B = ("InternLM2", 6144, 48, 48, 8, 16384)
REBUILT = {
    "InternVL-Chat-V1-5": internvl(
        decoder(*_20B, 92553, **dynamic(3.0)), _VIT_6B, "internlm2-chat"
    ),
    "InternVL2-40B": internvl(decoder("Llama", 7168, 60, 56, 8, 20480, 64007), _VIT_6B, "Hermes-2"),
    "InternVL2-Llama3-76B": internvl(
        decoder("Llama", 8192, 80, 64, 8, 28672, 128265), _VIT_6B, "internlm2-chat"
    ),
    "InternVL3_5-38B": internvl(
        decoder("Qwen3", 5120, 64, 64, 8, 25600, 151936, head_dim=128), _VIT_6B, "internvl2_5"
    ),
    "internlm2-chat-20b": decoder(*_20B, 92544, **dynamic(2.0)),
}
REBUILT |= {f"{name}-AWQ": awq(REBUILT[name]) for name in list(REBUILT)[:3]}
