"""Programmatic dependent launch: on Hopper and later, a kernel starts while the last one ends.

A step at batch 1 is hundreds of kernels of a few microseconds, so the gaps between them count.
"""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def chained(device: torch.device) -> dict[str, bool]:
    """The launch arguments of a kernel that calls `await_inputs`."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def await_inputs(CHAINED: tl.constexpr):
    """Every program must call this before it writes, returns, or reads a kernel's result."""
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
