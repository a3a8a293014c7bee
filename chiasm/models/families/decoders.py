"""The language models, alone or inside another: Llama, Qwen2, Qwen3, Phi-3 and InternLM2."""

from collections.abc import Mapping
from dataclasses import dataclass

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import Config, UnsupportedError, require
from chiasm.models.rope import describe_rope
from chiasm.models.spec import DecoderSpec, ModelSpec
from chiasm.models.tensors import module

_LAYER = "layers.{}."
_COMMON = {
    "embedding": "embed_tokens.weight",
    "attention_norm": _LAYER + "input_layernorm.weight",
    "out": _LAYER + "self_attn.o_proj.weight",
    "mlp_norm": _LAYER + "post_attention_layernorm.weight",
    "down": _LAYER + "mlp.down_proj.weight",
    "final_norm": "norm.weight",
}
_LLAMA = (
    _COMMON
    | {role: f"{_LAYER}self_attn.{role}_proj.weight" for role in "qkv"}
    | {role: f"{_LAYER}mlp.{role}_proj.weight" for role in ("gate", "up")}
)
_QWEN2 = _LLAMA | {f"{role}.bias": f"{_LAYER}self_attn.{role}_proj.bias" for role in "qkv"}
_QWEN3 = _LLAMA | {role: f"{_LAYER}self_attn.{role}.weight" for role in ("q_norm", "k_norm")}
_PHI3 = _COMMON | {
    "qkv": _LAYER + "self_attn.qkv_proj.weight",
    "gate_up": _LAYER + "mlp.gate_up_proj.weight",
}
_INTERNLM2 = {
    "embedding": "tok_embeddings.weight",
    "attention_norm": _LAYER + "attention_norm.weight",
    "grouped_qkv": _LAYER + "attention.wqkv.weight",
    "out": _LAYER + "attention.wo.weight",
    "mlp_norm": _LAYER + "ffn_norm.weight",
    "gate": _LAYER + "feed_forward.w1.weight",
    "up": _LAYER + "feed_forward.w3.weight",
    "down": _LAYER + "feed_forward.w2.weight",
    "final_norm": "norm.weight",
}


@dataclass(frozen=True)
class _Kind:
    tensors: Mapping[str, str]
    # What its config class fills in for an absent key.
    defaults: Config
    head: str = "lm_head"


_KINDS = {
    "internlm2": _Kind(_INTERNLM2, {"max_position_embeddings": 2048, "bias": True}, "output"),
    "llama": _Kind(_LLAMA, {"max_position_embeddings": 2048}),
    "phi3": _Kind(_PHI3, {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
    "qwen2": _Kind(_QWEN2, {"max_position_embeddings": 32768}),
    "qwen3": _Kind(_QWEN3, {"max_position_embeddings": 32768, "head_dim": 128}),
}
MODEL_TYPES = {
    f"{name}ForCausalLM": name.lower() for name in ("InternLM2", "Llama", "Phi3", "Qwen2", "Qwen3")
}


def describe(checkpoint: Checkpoint, config: Config) -> ModelSpec:
    """A text-only model."""
    config = config | {"model_type": MODEL_TYPES[config["architectures"][0]]}
    # InternLM2's Jinja template lacks the system message that its own chat code writes.
    template = "internlm2" if config["model_type"] == "internlm2" else None
    return ModelSpec(describe_decoder(config), vision=None, template=template)


def describe_decoder(config: Config, *, prefix: str = "", body: str = "model.") -> DecoderSpec:
    """Every tensor's name starts with `prefix`, and all but the output head's go on with `body`."""
    if config["model_type"] not in _KINDS:
        raise UnsupportedError(f"the language model {config['model_type']!r}")
    kind = _KINDS[config["model_type"]]
    config = kind.defaults | config
    require(config, hidden_act="silu", use_sliding_window=False)
    require(config, bias=False, attention_bias=False, mlp_bias=False)
    hidden, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    kv_heads = config.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads")
    head_size = config.get("head_dim") or hidden // heads
    max_positions = config["max_position_embeddings"]
    if config["model_type"] == "phi3":
        # A sequence that fits in the sliding window is not affected by it.
        max_positions = min(max_positions, config.get("sliding_window") or max_positions)
    return DecoderSpec(
        hidden=hidden,
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp=config["intermediate_size"],
        vocab=config["vocab_size"],
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=describe_rope(config, head_size),
        max_positions=max_positions,
        may_tie_head=config.get("tie_word_embeddings", False),
        tensors={role: prefix + body + name for role, name in kind.tensors.items()}
        | module("head", prefix + kind.head, bias=False),
    )
