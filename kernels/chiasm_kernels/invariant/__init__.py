"""Batch-invariant operations: a row's result is the same bit for bit, in any batch.

Floating-point sums depend on their order, and fast libraries choose that order by the batch's size.
The forms here fix it. Attention and DeltaNet also need a scheduler that cuts prompts only at
multiples of BLOCK_TOKENS, and that gives every token of an answer to the decode kernels.
"""

from chiasm_kernels.invariant.selection import InvariantKernels

__all__ = ["InvariantKernels"]
