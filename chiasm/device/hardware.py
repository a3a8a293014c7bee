"""Prepares torch for one device, and chooses the dtype."""

import logging
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch

from chiasm.core.errors import FatalError

log = logging.getLogger(__name__)


def open_device(name: str, processes: int = 1) -> torch.device:
    """Makes `name` the calling thread's device. `processes` compute on the CPU at the same time."""
    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise FatalError(
                f"torch {torch.__version__} cannot use this machine's NVIDIA driver. Update the "
                "driver, install a build of torch for its CUDA version, or use --device cpu."
            )
        check_build(device)
        torch.cuda.set_device(device)
        # Sums inside a 16-bit matrix product stay in fp32.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.set_num_threads(1)
    elif "OMP_NUM_THREADS" not in os.environ:
        cores = min(torch.get_num_threads(), _cgroup_cores())
        torch.set_num_threads(max(1, int(cores) // processes))
    return device


def check_build(device: torch.device) -> None:
    """Otherwise the first kernel would fail with "no kernel image is available"."""
    major, minor = torch.cuda.get_device_capability(device)
    ours = 10 * major + minor
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list())):
        # Machine code runs on later GPUs of its generation, and PTX on every later GPU.
        if int(number) <= ours and (kind == "compute" or int(number) // 10 == major):
            return
    # Only the CUDA 12.6 builds have the V100, and PyTorch's plans end them with 2.14.
    build = "cu126 'torch<2.15'" if ours < 75 else "auto torch"
    raise FatalError(
        f"torch {torch.__version__} was built without {torch.cuda.get_device_name(device)} "
        f"(sm_{ours}). Install a build that has it: uv pip install --reinstall "
        f"--torch-backend={build}"
    )


def choose_dtype(choice: str, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        fast_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
        automatic = torch.bfloat16 if fast_bfloat16 else torch.float32
    elif torch.cuda.get_device_capability(device) >= (8, 0):
        automatic = torch.bfloat16
    else:
        automatic = torch.float16
        if choice in ("auto", "bfloat16"):
            log.warning(
                "%s has no bfloat16: using float16, with norms, softmax and sums in float32",
                torch.cuda.get_device_name(device),
            )
            return automatic
    chosen: torch.dtype = automatic if choice == "auto" else getattr(torch, choice)
    return chosen


def require_kernels(fallbacks: Mapping[str, str]) -> None:
    """For --require-kernels. `fallbacks` has the reason why each failed kernel did."""
    if reasons := "; ".join(f"{name}: {reason}" for name, reason in fallbacks.items()):
        raise FatalError(
            f"Kernels failed their start-up check ({reasons}). Run `chiasm doctor`, or drop "
            "--require-kernels to serve with far slower PyTorch code."
        )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    limit = _cgroup("memory.max")
    if limit[:1] not in ([], ["max"]):
        stat = _cgroup("memory.stat")
        available = min(available, int(limit[0]) - int(stat[stat.index("anon") + 1]))
    return available


def out_of_memory(what: str, device: torch.device, remedy: str) -> FatalError:
    free, total = torch.cuda.mem_get_info(device)
    ours = torch.cuda.memory_reserved(device)
    return FatalError(
        f"{what} does not fit on {device}: it had taken {ours / 2**30:.1f} GiB of the GPU's "
        f"{total / 2**30:.1f}, and others hold {(total - free - ours) / 2**30:.1f}. {remedy}"
    )


def _cgroup_cores() -> float:
    quota = _cgroup("cpu.max")
    return math.inf if quota[:1] in ([], ["max"]) else math.ceil(int(quota[0]) / int(quota[1]))


def _cgroup(name: str) -> list[str]:
    try:
        return Path("/sys/fs/cgroup", name).read_text().split()
    except OSError:
        return []
