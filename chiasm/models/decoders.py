"""The language models: Llama and Qwen2."""

from chiasm.models.config import Config, UnsupportedError, require
from chiasm.models.spec import DecoderSpec, module

_DEFAULTS: dict[str, Config] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768},
}


def describe_decoder(config: Config, *, body: str, head: str, may_tie_head: bool) -> DecoderSpec:
    """`body` is the prefix of every tensor but the output head, whose module is `head`."""
    kind = config["model_type"]
    if kind not in _DEFAULTS:
        raise UnsupportedError(f"the language model {kind!r}")
    config = _DEFAULTS[kind] | config
    require(config, hidden_act="silu", attention_bias=False, mlp_bias=False)
    require(config, use_sliding_window=False, quantization_config=None)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    # Dynamic NTK is plain RoPE up to max_position_embeddings, where sequences are capped.
    if (scaling := rope.get("rope_type", rope.get("type"))) not in (None, "default", "dynamic"):
        raise UnsupportedError(f"the RoPE scaling {scaling!r}")

    layer = body + "layers.{}."
    tensors = {
        "embedding": body + "embed_tokens.weight",
        "attention_norm": layer + "input_layernorm.weight",
        **module("q", layer + "self_attn.q_proj", bias=kind == "qwen2"),
        **module("k", layer + "self_attn.k_proj", bias=kind == "qwen2"),
        **module("v", layer + "self_attn.v_proj", bias=kind == "qwen2"),
        "out": layer + "self_attn.o_proj.weight",
        "mlp_norm": layer + "post_attention_layernorm.weight",
        "gate": layer + "mlp.gate_proj.weight",
        "up": layer + "mlp.up_proj.weight",
        "down": layer + "mlp.down_proj.weight",
        "final_norm": body + "norm.weight",
        "head": head + ".weight",
    }
    heads = config["num_attention_heads"]
    return DecoderSpec(
        hidden=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or config["hidden_size"] // heads,
        mlp=config["intermediate_size"],
        vocab=config["vocab_size"],
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope_theta=rope.get("rope_theta") or config.get("rope_theta", 1e4),
        max_positions=config["max_position_embeddings"],
        may_tie_head=may_tie_head,
        tensors=tensors,
    )
