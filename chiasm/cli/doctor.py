"""`chiasm doctor`: checks a machine, and prints a report.

A check that touches a device runs in a process of its own, with a time limit, so that a crash or a
hang is one more line of the report.
"""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil

from chiasm import __version__
from chiasm.options import ComputeOptions, EncoderOptions, LlmOptions, to_arguments
from chiasm.planning.placement import count_gpus, place
from chiasm.runtime.process import describe_exit

_PACKAGES = ("torch", "triton", "grpcio", "protobuf", "tokenizers", "safetensors", "pillow")
_VARIABLES = re.compile(r"(CUDA|NCCL|GLOO|TRITON|PYTORCH|OMP)_.*")
_CHECK_TIMEOUT_S = 300
# NCCL's buffers between two ranks. A container gets 64 MiB unless it asks for more.
_SHARED_MEMORY_BYTES = 256 << 20

Result = tuple[bool, str]


def examine(
    model: str | None,
    compute: ComputeOptions,
    llm: LlmOptions,
    encoder: EncoderOptions,
    lora_modules: str | None = None,
) -> bool:
    """Prints the report, and returns whether every check passed."""
    gpus = 0 if compute.device == "cpu" else count_gpus()
    ranks, options = place(compute.device, llm.tp, gpus), to_arguments(compute)
    passed = _show("Versions", (True, _versions()))
    passed &= _show("Devices", _check("devices"))
    if gpus and shutil.which("nvidia-smi"):
        _show("Topology", (True, _run(["nvidia-smi", "topo", "-m"])[1]))
    passed &= _show("Shared memory", _shared_memory(needed=len(ranks) > 1 and gpus > 0))
    for device in dict.fromkeys(ranks):
        passed &= _show(f"Kernels on {device}", _check("kernels", device, *options))
    passed &= _show("All-reduce", _all_reduce(ranks if llm.tp > 1 else _any_ranks(ranks[0], gpus)))
    if model is not None:
        arguments = [*to_arguments(compute, llm, encoder), f"--lora-modules={lora_modules or ''}"]
        passed &= _show(f"{model} at --tp {llm.tp}", _check("fit", model, *arguments))
    print("All checks passed." if passed else "Some checks FAILED.")
    return passed


def _show(title: str, result: Result) -> bool:
    passed, text = result
    print(title if passed else f"{title}: FAILED", *text.splitlines(), sep="\n  ", flush=True)
    return passed


def _versions() -> str:
    def version(package: str) -> str:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            return "not installed"

    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    lines = [
        f"chiasm {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{package} {version(package)}" for package in _PACKAGES),
        f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB of memory",
        f"C compiler, which Triton needs: {compiler or 'none'}",
        *(f"{name}={os.environ[name]}" for name in sorted(os.environ) if _VARIABLES.match(name)),
    ]
    if shutil.which("nvidia-smi"):
        _, found = _run(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"])
        lines.append("NVIDIA driver " + found.partition("\n")[0])
    return "\n".join(lines)


def _shared_memory(*, needed: bool) -> Result:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    text = f"/dev/shm has {free >> 20} MiB free"
    if free >= _SHARED_MEMORY_BYTES:
        return True, text
    return not needed, f"{text}, too little for NCCL between GPUs. Use docker run --shm-size=1g."


def _any_ranks(first: str, gpus: int) -> list[str]:
    return [f"cuda:{index}" for index in range(gpus)] if gpus > 1 else [first, first]


def _all_reduce(devices: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(devices)) as pool:
        arguments = ",".join(devices), f"file://{folder}/rendezvous"
        ranks = range(len(devices))
        results = list(pool.map(lambda rank: _check("all-reduce", str(rank), *arguments), ranks))
    failures = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(results) if not ok]
    return not failures, "\n".join(failures) or results[0][1]


def _check(*arguments: str) -> Result:
    return _run([sys.executable, "-P", "-u", "-m", "chiasm_llm.checks", *arguments])


def _run(command: list[str]) -> Result:
    try:
        done = subprocess.run(command, capture_output=True, timeout=_CHECK_TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        return False, f"{_text(error.stdout)}\nIt hung for {_CHECK_TIMEOUT_S} s.".strip()
    if done.returncode == 0:
        return True, _text(done.stdout)
    cause = "\n".join(_text(done.stderr).splitlines()[-8:]) or describe_exit(done.returncode)
    return False, f"{_text(done.stdout)}\n{cause}".strip()


def _text(output: bytes | None) -> str:
    return re.sub(r"\x1b\[\d*m", "", (output or b"").decode(errors="replace")).strip()
