"""The operations that models run on: Triton kernels, each with a plain PyTorch twin.

The twins in `twins` define each operation, serve the CPU, and are the oracle for the kernels.
"""

from chiasm_kernels.paging import BLOCK_TOKENS, Paging
from chiasm_kernels.probes import Probes
from chiasm_kernels.selection import Kernels, select_kernels

__all__ = ["BLOCK_TOKENS", "Kernels", "Paging", "Probes", "select_kernels"]
