"""The language models, alone or inside another: Llama, Qwen2 to Qwen3.5, Phi-3 and InternLM2."""

from collections.abc import Mapping
from dataclasses import dataclass

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import Config, UnsupportedError, require
from chiasm.models.rope import describe_rope, max_positions
from chiasm.models.spec import DecoderSpec, DeltaNetSpec, ExpertsSpec, ModelSpec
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
_QWEN3_5 = {role: name for role, name in _QWEN3.items() if role != "q"} | {
    "gated_q": _QWEN3["q"],
    "delta_qkv": _LAYER + "linear_attn.in_proj_qkv.weight",
    "delta_z": _LAYER + "linear_attn.in_proj_z.weight",
    "delta_b": _LAYER + "linear_attn.in_proj_b.weight",
    "delta_a": _LAYER + "linear_attn.in_proj_a.weight",
    "delta_conv": _LAYER + "linear_attn.conv1d.weight",
    "delta_log_rates": _LAYER + "linear_attn.A_log",
    "delta_dt_bias": _LAYER + "linear_attn.dt_bias",
    "delta_norm": _LAYER + "linear_attn.norm.weight",
    "delta_out": _LAYER + "linear_attn.out_proj.weight",
}
_PROJECTIONS = ("gate", "up", "down")
_EXPERTS = {"router": _LAYER + "mlp.gate.weight"} | {
    f"expert_{role}": f"{_LAYER}mlp.experts.{{}}.{role}_proj.weight" for role in _PROJECTIONS
}
_SHARED_EXPERT = {"shared_gate": _LAYER + "mlp.shared_expert_gate.weight"} | {
    role: f"{_LAYER}mlp.shared_expert.{role}_proj.weight" for role in _PROJECTIONS
}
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
    """What tells one `model_type` from another."""

    tensors: Mapping[str, str]
    # What its config class fills in for an absent key.
    defaults: Config
    head: str = "lm_head"


_QWEN_DEFAULTS = {"max_position_embeddings": 32768}
_QWEN2_VL = _Kind(
    _QWEN2,
    _QWEN_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
)
_QWEN3_VL_DEFAULTS = {
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
    "mrope_section": [24, 20, 20],
    "mrope_interleaved": True,
    "norm_topk_prob": True,
}
_QWEN3_5_DEFAULTS = _QWEN_DEFAULTS | {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
    "norm_topk_prob": True,
    "full_attention_interval": 4,
}
_KINDS = {
    "internlm2": _Kind(_INTERNLM2, {"max_position_embeddings": 2048, "bias": True}, "output"),
    "llama": _Kind(_LLAMA, {"max_position_embeddings": 2048}),
    "phi3": _Kind(_PHI3, {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
    "qwen2": _Kind(_QWEN2, _QWEN_DEFAULTS),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": _Kind(_QWEN3, _QWEN_DEFAULTS | {"head_dim": 128}),
    "qwen3_moe": _Kind(_QWEN3 | _EXPERTS, _QWEN_DEFAULTS | {"norm_topk_prob": False}),
    "qwen3_vl_text": _Kind(_QWEN3, _QWEN3_VL_DEFAULTS | {"head_dim": 128}),
    "qwen3_vl_moe_text": _Kind(_QWEN3 | _EXPERTS, _QWEN3_VL_DEFAULTS),
    "qwen3_5_text": _Kind(_QWEN3_5, _QWEN3_5_DEFAULTS),
    "qwen3_5_moe_text": _Kind(_QWEN3_5 | _EXPERTS | _SHARED_EXPERT, _QWEN3_5_DEFAULTS),
}
# By the architecture of a text-only checkpoint.
MODEL_TYPES = {
    "InternLM2ForCausalLM": "internlm2",
    "LlamaForCausalLM": "llama",
    "Phi3ForCausalLM": "phi3",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3_5ForCausalLM": "qwen3_5_text",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
}
# Qwen3's dense models predate the parser, and keep their reasoning in the answer's text.
_THINKING = ("qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")


def describe(checkpoint: Checkpoint, config: Config) -> ModelSpec:
    """A text-only model."""
    kind = MODEL_TYPES[config["architectures"][0]]
    return ModelSpec(
        describe_decoder(config | (config.get("text_config") or {}) | {"model_type": kind}),
        vision=None,
        # InternLM2's Jinja template lacks the system message that its own chat code writes.
        template="internlm2" if kind == "internlm2" else None,
        reasoning_parser="qwen3" if kind in _THINKING else None,
        # A text model that was cut from a vision-language one may keep that one's names and tower.
        unused_prefixes=("mtp.", "model.visual."),
        renames=(("model.language_model.", "model."),),
    )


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
    longest = max_positions(config)
    if config["model_type"] == "phi3":
        # A sequence that fits in the sliding window is not affected by it.
        longest = min(longest, config.get("sliding_window") or longest)
    if "mrope_section" not in kind.defaults:
        require(config | (config.get("rope_parameters") or {}), partial_rotary_factor=1)
    experts = _describe_experts(config, kind) if "router" in kind.tensors else None
    if experts is None and any(
        map(config.get, ("num_experts", "num_local_experts", "n_routed_experts"))
    ):
        raise UnsupportedError(f"a mixture of experts in {config['model_type']}")
    shared = experts is not None and experts.shared
    return DecoderSpec(
        hidden=hidden,
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp=config["shared_expert_intermediate_size" if shared else "intermediate_size"],
        vocab=config["vocab_size"],
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=describe_rope(config, head_size),
        max_positions=longest,
        may_tie_head=config.get("tie_word_embeddings", False),
        tensors={role: prefix + body + name for role, name in kind.tensors.items()}
        | module("head", prefix + kind.head, bias=False),
        norm_offset=float("gated_q" in kind.tensors),
        deltanet=_describe_deltanet(config) if "delta_qkv" in kind.tensors else None,
        experts=experts,
    )


def _describe_deltanet(config: Config) -> DeltaNetSpec:
    layers, interval = range(config["num_hidden_layers"]), config["full_attention_interval"]
    types = config.get("layer_types") or [
        "linear_attention" if (layer + 1) % interval else "full_attention" for layer in layers
    ]
    if unknown := set(types) - {"linear_attention", "full_attention"}:
        raise UnsupportedError(f"layers of the type {min(unknown)!r}")
    if len(types) != len(layers):
        raise ValueError(f"layer_types has {len(types)} entries for {len(layers)} layers")
    spec = DeltaNetSpec(
        layers=frozenset(layer for layer in layers if types[layer] == "linear_attention"),
        key_heads=config.get("linear_num_key_heads", 16),
        value_heads=config.get("linear_num_value_heads", 32),
        key_size=config.get("linear_key_head_dim", 128),
        value_size=config.get("linear_value_head_dim", 128),
        conv_width=config.get("linear_conv_kernel_dim", 4),
    )
    if spec.value_heads % spec.key_heads:
        raise ValueError(f"{spec.value_heads} value heads cannot share {spec.key_heads} key heads")
    return spec


def _describe_experts(config: Config, kind: _Kind) -> ExpertsSpec:
    shared, layers = "shared_gate" in kind.tensors, range(config["num_hidden_layers"])
    dense, step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
    return ExpertsSpec(
        # Qwen3.5 has experts in every layer, whatever those two keys say.
        layers=frozenset(n for n in layers if shared or (n not in dense and (n + 1) % step == 0)),
        count=config.get("num_local_experts") or config["num_experts"],
        per_token=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        # The vision-language models always normalize.
        normalize=kind.defaults["norm_topk_prob"] or config["norm_topk_prob"],
        shared=shared,
    )
