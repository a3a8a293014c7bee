"""What each operation computes, in plain PyTorch. Norms, softmax and the residual are fp32."""

from chiasm_kernels.reference.attention import (
    decode_attention,
    prefill_attention,
    rope_and_store,
    rotate_heads,
    tile_attention,
    varlen_attention,
)
from chiasm_kernels.reference.delta_net import deltanet
from chiasm_kernels.reference.lora import add_lora
from chiasm_kernels.reference.mixture import experts
from chiasm_kernels.reference.pointwise import add_norm, embed, logsumexp, sigmoid_mul, silu_mul
from chiasm_kernels.reference.products import (
    activate,
    activated_linear,
    gated_linear,
    linear,
    logits,
    quantized_linear,
    w8a8_linear,
)
from chiasm_kernels.reference.resample import FILTER_SUPPORT, resize
from chiasm_kernels.reference.sampling import rule_out, sample

__all__ = [
    "FILTER_SUPPORT",
    "activate",
    "activated_linear",
    "add_lora",
    "add_norm",
    "decode_attention",
    "deltanet",
    "embed",
    "experts",
    "gated_linear",
    "linear",
    "logits",
    "logsumexp",
    "prefill_attention",
    "quantized_linear",
    "resize",
    "rope_and_store",
    "rotate_heads",
    "rule_out",
    "sample",
    "sigmoid_mul",
    "silu_mul",
    "tile_attention",
    "varlen_attention",
    "w8a8_linear",
]
