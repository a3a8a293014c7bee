"""Every role that a tensor can have, and the shape that a description implies for it."""

from collections.abc import Mapping

from chiasm.models.spec import DecoderSpec, ModelSpec, VisionSpec

Shape = tuple[int, ...]

# In AWQ, this many consecutive inputs of one output share a scale and a zero.
AWQ_GROUP = 128


def stored_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """The checkpoint's tensors by name, the output head included even if it may be tied."""
    return decoder_shapes(spec.decoder) | (
        vision_shapes(spec.vision, spec.decoder.hidden) if spec.vision else {}
    )


def decoder_shapes(spec: DecoderSpec) -> dict[str, Shape]:
    hidden, q, kv = spec.hidden, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    matrices: dict[str, Shape] = {
        "q": (q, hidden),
        **dict.fromkeys(("k", "v"), (kv, hidden)),
        # `qkv` is those three in turn. `grouped_qkv` has each KV head's queries, key and value.
        **dict.fromkeys(("qkv", "grouped_qkv"), (q + 2 * kv, hidden)),
        "out": (hidden, q),
        **dict.fromkeys(("gate", "up"), (spec.mlp, hidden)),
        "gate_up": (2 * spec.mlp, hidden),
        "down": (hidden, spec.mlp),
    }
    roles = matrices | {
        **dict.fromkeys(("embedding", "head"), (spec.vocab, hidden)),
        **dict.fromkeys(("attention_norm", "mlp_norm", "final_norm"), (hidden,)),
        **dict.fromkeys(("q_norm", "k_norm"), (spec.head_size,)),
    }
    shapes = _by_name(spec.tensors, roles, spec.layers)
    if spec.awq:
        quantized = {role: name for role, name in spec.tensors.items() if role in matrices}
        for name, (outputs, inputs) in _by_name(quantized, roles, spec.layers).items():
            del shapes[name]
            levels, zeros, scales = awq_names(name)
            shapes[levels] = (inputs, outputs // 8)
            shapes[zeros] = (inputs // AWQ_GROUP, outputs // 8)
            shapes[scales] = (inputs // AWQ_GROUP, outputs)
    return shapes


def awq_names(weight: str) -> list[str]:
    """The three tensors that stand for a matrix: its levels, zeros and scales."""
    return [weight.removesuffix("weight") + part for part in ("qweight", "qzeros", "scales")]


def vision_shapes(spec: VisionSpec, columns: int) -> dict[str, Shape]:
    """`columns` is the width of a feature row."""
    width, merged = spec.hidden, spec.hidden * spec.merge**2
    tokens = (spec.tile_px // spec.patch_px) ** 2 + ("class_token" in spec.tensors)
    norms = ("first_norm", "attention_norm", "q_norm", "k_norm", "mlp_norm", "final_norm")
    roles: dict[str, Shape] = {
        "patches": (width, 3, spec.patch_px, spec.patch_px),
        "positions": (tokens, width),
        **dict.fromkeys((*norms, "unused_norm"), (width,)),
        **dict.fromkeys(("class_token", "attention_scale", "mlp_scale"), (width,)),
        **dict.fromkeys(("q", "k", "v", "out"), (width, width)),
        "qkv": (3 * width, width),
        "up": (spec.mlp, width),
        "down": (width, spec.mlp),
        **dict.fromkeys(("projector_norm", "line_end", "grid_end"), (merged,)),
        "projector_in": (columns, merged),
        "projector_out": (columns, columns),
    }
    return _by_name(spec.tensors, roles, spec.layers)


def _by_name(names: Mapping[str, str], roles: Mapping[str, Shape], layers: int) -> dict[str, Shape]:
    biases = {f"{role}.bias": shape[:1] for role, shape in roles.items()}
    return {
        name.format(layer): biases.get(role) or roles[role]
        for role, name in names.items()
        for layer in range(layers)
    }
