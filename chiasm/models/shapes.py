"""Every role that a tensor can have, and the shape that a description implies for it."""

from chiasm.models.spec import DecoderSpec, ModelSpec
from chiasm.models.tensors import Shape, shapes_by_name
from chiasm.models.vision import vision_shapes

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
    shapes = shapes_by_name(spec.tensors, roles, spec.layers)
    if spec.awq:
        quantized = {role: name for role, name in spec.tensors.items() if role in matrices}
        for name, (outputs, inputs) in shapes_by_name(quantized, roles, spec.layers).items():
            del shapes[name]
            levels, zeros, scales = awq_names(name)
            shapes[levels] = (inputs, outputs // 8)
            shapes[zeros] = (inputs // AWQ_GROUP, outputs // 8)
            shapes[scales] = (inputs // AWQ_GROUP, outputs)
    return shapes


def awq_names(weight: str) -> list[str]:
    """The three tensors that stand for a matrix: its levels, zeros and scales."""
    return [weight.removesuffix("weight") + part for part in ("qweight", "qzeros", "scales")]
