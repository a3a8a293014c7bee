"""The Triton kernels. Each function computes what its namesake in `reference` describes.

Sizes that change between calls are never specialised on, so that nothing compiles after warm-up.
"""

from chiasm_kernels.triton_ops.attention import decode_attention, prefill_attention
from chiasm_kernels.triton_ops.delta_net import deltanet
from chiasm_kernels.triton_ops.fp8 import w8a8_linear
from chiasm_kernels.triton_ops.lora import add_lora
from chiasm_kernels.triton_ops.matvec import activated_linear, gated_linear, linear, logits
from chiasm_kernels.triton_ops.mixture import experts
from chiasm_kernels.triton_ops.pointwise import add_norm, embed, logsumexp, sigmoid_mul, silu_mul
from chiasm_kernels.triton_ops.resample import resize
from chiasm_kernels.triton_ops.rope import rope_and_store, rotate_heads
from chiasm_kernels.triton_ops.sampling import rule_out, sample
from chiasm_kernels.triton_ops.tower_attention import tile_attention, varlen_attention
from chiasm_kernels.triton_ops.weight_only import quantized_linear

__all__ = [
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
