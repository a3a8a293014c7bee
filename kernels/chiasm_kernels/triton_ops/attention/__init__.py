"""Attention over the paged KV cache.

No slot past a sequence's end is ever loaded. A reused block may hold its last owner's NaN, and
masking the scores would not stop 0 * NaN.
"""

from chiasm_kernels.triton_ops.attention.decode import decode_attention
from chiasm_kernels.triton_ops.attention.prefill import prefill_attention

__all__ = ["decode_attention", "prefill_attention"]
