"""The operations that models run on: Triton kernels, each with a plain PyTorch twin.

The twins in `twins` define each operation. They are the oracle and the fallback, for the kernels
and for `cpu_ops`.
"""

from chiasm_kernels.paging import BLOCK_TOKENS, Paging
from chiasm_kernels.probes import Probes
from chiasm_kernels.selection import Kernels, select_kernels

__all__ = ["BLOCK_TOKENS", "Kernels", "Paging", "Probes", "select_kernels"]
