"""Which device each rank and encoder gets. Works without importing torch."""

import ctypes
import importlib.util
import re
import runpy
from pathlib import Path

from chiasm.core.errors import FatalError


def count_gpus() -> int:
    """The CUDA devices that torch will see."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        return 0
    if not runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("cuda"):
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def place(choice: str, count: int, gpus: int, flag: str = "--device") -> list[str]:
    """One device for each of `count` processes. A single GPU is the first of consecutive ones."""
    if choice == "cpu" or (choice == "auto" and not gpus):
        return ["cpu"] * count
    if choice in ("auto", "cuda"):
        choice = "cuda:0"
    if not re.fullmatch(r"cuda:\d+(,cuda:\d+)*", choice):
        raise FatalError(f"{flag} {choice!r} is not auto, cpu, cuda, cuda:N or a list of cuda:N.")
    indices = [int(name.removeprefix("cuda:")) for name in choice.split(",")]
    if len(indices) == 1:
        indices = list(range(indices[0], indices[0] + count))
    if len(indices) != count:
        raise FatalError(f"{flag} lists {len(indices)} devices for {count} processes.")
    if max(indices) >= gpus:
        raise FatalError(
            f"{count} process(es) on {flag} {choice} need cuda:{max(indices)}, but torch sees "
            f"{gpus} GPU(s). Check CUDA_VISIBLE_DEVICES and the driver, lower --tp, or use "
            f"{flag} cpu."
        )
    return [f"cuda:{index}" for index in indices]


def place_encoders(choice: str | None, count: int, ranks: list[str], gpus: int) -> list[str]:
    """The encoders' devices: those chosen, else GPUs that no rank uses, else rank 0's device."""
    if choice is not None:
        devices = place(choice, choice.count(",") + 1, gpus, "--encoder-device")
    elif ranks[0] == "cpu":
        devices = ["cpu"]
    else:
        devices = [f"cuda:{i}" for i in range(gpus) if f"cuda:{i}" not in ranks] or ranks[:1]
    return [devices[index % len(devices)] for index in range(count)]


def place_services(
    device: str, encoder_device: str | None, ranks: int, encoders: int
) -> tuple[list[str], list[str]]:
    """The devices of this machine's ranks, and those of its encoders."""
    gpus = 0 if device == "cpu" and not encoder_device else count_gpus()
    devices = place(device, ranks, gpus)
    return devices, place_encoders(encoder_device, encoders, devices, gpus)
