"""Compiles the kernels that a call would launch, for a GPU that this machine need not have.

Triton's interpreter must be off, so this runs in a process of its own.
"""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from chiasm_kernels import gpus

# The shared memory of one thread block, by compute capability.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 89: 99, 90: 227}


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int


@contextlib.contextmanager
def compiling_for(capability):
    """Yields a list that grows by each new kernel. None of them runs, so results are garbage."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
    )
    found, seen, run = [], set(), triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            found.append(_resources(kernel))

    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(gpus, "capability", lambda _: divmod(capability, 10)),
        mock.patch.object(gpus, "multiprocessors", lambda _: 132),
        mock.patch.object(gpus, "shared_bytes", lambda _: SHARED_KIB[capability] << 10),
    ):
        yield found


def _resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, registers, stack, kernel.metadata.shared)
