"""The operations that models run on: Triton kernels, each with a plain PyTorch reference op.

`reference` defines each operation. It is the oracle and the fallback, for the Triton kernels and
for `cpu_ops`.
"""

from chiasm_kernels.attention_metadata import (
    BLOCK_TOKENS,
    AttentionMetadata,
    plan_varlen,
)
from chiasm_kernels.linear import Linear, make_linear
from chiasm_kernels.lora import AdapterSelection, Lora
from chiasm_kernels.probes import Probes
from chiasm_kernels.selection import Kernels, select_kernels

__all__ = [
    "BLOCK_TOKENS",
    "AdapterSelection",
    "AttentionMetadata",
    "Kernels",
    "Linear",
    "Lora",
    "Probes",
    "make_linear",
    "plan_varlen",
    "select_kernels",
]
