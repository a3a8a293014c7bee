"""The Triton kernels. Each function computes what its namesake in `reference ops` describes.

Sizes that change between calls are never specialised on, so that nothing compiles after warm-up.
"""

from chiasm_kernels.triton_ops.attention import decode_attention, prefill_attention
from chiasm_kernels.triton_ops.fp8 import fp8_linear
from chiasm_kernels.triton_ops.matvec import activated_linear, gated_linear, linear, logits
from chiasm_kernels.triton_ops.packed import packed_linear
from chiasm_kernels.triton_ops.pointwise import add_norm, embed, silu_mul
from chiasm_kernels.triton_ops.resample import resize
from chiasm_kernels.triton_ops.rope import rope_and_store
from chiasm_kernels.triton_ops.sampling import sample
from chiasm_kernels.triton_ops.tower_attention import tile_attention

__all__ = [
    "activated_linear",
    "add_norm",
    "decode_attention",
    "embed",
    "fp8_linear",
    "gated_linear",
    "linear",
    "logits",
    "packed_linear",
    "prefill_attention",
    "resize",
    "rope_and_store",
    "sample",
    "silu_mul",
    "tile_attention",
]
