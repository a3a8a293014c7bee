"""Every role that a decoder's tensor can have, and the shape that a description implies for it."""

from chiasm.models.spec import DecoderSpec, ModelSpec
from chiasm.models.tensors import Shape
from chiasm.models.vision import vision_shapes

# Small matrices whose precision matters, which --quantization leaves as they are.
UNQUANTIZED_ROLES = frozenset(("router", "shared_gate", "delta_a", "delta_b"))


def stored_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """The checkpoint's tensors by name, unquantised and with each expert by itself.

    The output head is included even if it may be tied.
    """
    return decoder_shapes(spec.decoder) | (
        vision_shapes(spec.vision, spec.decoder.hidden) if spec.vision else {}
    )


def decoder_shapes(spec: DecoderSpec) -> dict[str, Shape]:
    table = spec.vocab, spec.hidden
    outer = {"embedding": table, "head": table, "final_norm": (spec.hidden,)}
    shapes: dict[str, Shape] = {spec.tensors[role]: shape for role, shape in outer.items()}
    for layer in range(spec.layers):
        for role, shape in layer_roles(spec, layer).items():
            copies = spec.experts.count if spec.experts and role.startswith("expert_") else 1
            shapes |= {spec.tensors[role].format(layer, n): shape for n in range(copies)}
    return shapes | (decoder_shapes(spec.mtp) if spec.mtp else {})


def layer_roles(spec: DecoderSpec, layer: int) -> dict[str, Shape]:
    """The roles that this layer's tensors have, with their shapes."""
    roles: dict[str, Shape] = dict.fromkeys(("attention_norm", "mlp_norm"), (spec.hidden,))
    roles |= _deltanet(spec) if spec.has_deltanet(layer) else _attention(spec)
    roles |= _experts(spec) if spec.has_experts(layer) else _gated_mlp(spec)
    # Only an MTP layer has these, for its two inputs.
    roles |= dict.fromkeys(("embedding_norm", "hidden_norm"), (spec.hidden,))
    roles["join"] = spec.hidden, 2 * spec.hidden
    roles |= {f"{role}.bias": shape[:1] for role, shape in roles.items()}
    return {role: shape for role, shape in roles.items() if role in spec.tensors}


def _attention(spec: DecoderSpec) -> dict[str, Shape]:
    hidden, q, kv = spec.hidden, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return {
        "q": (q, hidden),
        # Each head's query, then the gate of its output.
        "gated_q": (2 * q, hidden),
        **dict.fromkeys(("k", "v"), (kv, hidden)),
        # `qkv` is those three in turn. `grouped_qkv` has each KV head's queries, key and value.
        **dict.fromkeys(("qkv", "grouped_qkv"), (q + 2 * kv, hidden)),
        **dict.fromkeys(("q_norm", "k_norm"), (spec.head_size,)),
        "out": (hidden, q),
    }


def _deltanet(spec: DecoderSpec) -> dict[str, Shape]:
    delta = spec.deltanet
    assert delta
    keys, values = delta.key_heads * delta.key_size, delta.value_heads * delta.value_size
    return {
        "delta_qkv": (2 * keys + values, spec.hidden),
        "delta_z": (values, spec.hidden),
        **dict.fromkeys(("delta_b", "delta_a"), (delta.value_heads, spec.hidden)),
        "delta_conv": (2 * keys + values, 1, delta.conv_width),
        **dict.fromkeys(("delta_log_rates", "delta_dt_bias"), (delta.value_heads,)),
        "delta_norm": (delta.value_size,),
        "delta_out": (spec.hidden, values),
    }


def _gated_mlp(spec: DecoderSpec) -> dict[str, Shape]:
    return {
        **dict.fromkeys(("gate", "up"), (spec.mlp, spec.hidden)),
        "gate_up": (2 * spec.mlp, spec.hidden),
        "down": (spec.hidden, spec.mlp),
    }


def _experts(spec: DecoderSpec) -> dict[str, Shape]:
    experts = spec.experts
    assert experts
    return {
        "router": (experts.count, spec.hidden),
        **dict.fromkeys(("expert_gate", "expert_up"), (experts.width, spec.hidden)),
        "expert_down": (spec.hidden, experts.width),
        "shared_gate": (1, spec.hidden),
    } | (_gated_mlp(spec) if experts.shared else {})
