"""The properties of a GPU that kernels are chosen and tuned by."""

import functools

import torch

# What the kernels plan for when they run in Triton's interpreter.
_INTERPRETER_MULTIPROCESSORS, _INTERPRETER_SHARED_BYTES = 16, 64 << 10


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def is_hopper(device: torch.device) -> bool:
    return capability(device)[0] == 9


def has_tensor_cores(device: torch.device) -> bool:
    """Whether `tl.dot` uses them. On a V100 or T4 it compiles to scalar code, which spills."""
    return not (0, 0) < capability(device) < (8, 0)


def has_fp8(device: torch.device) -> bool:
    return capability(device) >= (8, 9)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.cache
def shared_bytes(device: torch.device) -> int:
    """The shared memory that one thread block may use. CUDA keeps 1 KiB for itself."""
    if device.type != "cuda":
        return _INTERPRETER_SHARED_BYTES
    return int(torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor) - 1024
