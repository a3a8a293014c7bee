"""How an encoder tells the LLM service on the same GPU that its tower is running.

Two processes get equal turns on a GPU, so streaming answers would double the tower's time. The
launcher names a file for each shared GPU. It holds the time until which the tower claims that GPU.
"""

import mmap
import os
import time
from collections.abc import Iterable
from pathlib import Path

_VARIABLE = "_CHIASM_GPU_CLAIMS"
# A claim that is not renewed lapses, so an encoder that hangs or dies does not slow the answers.
_LEASE_S = 0.25


def claims_environment(folder: Path, devices: Iterable[str]) -> dict[str, str]:
    """The variables for a service that may share these devices."""
    gpus = sorted(set(devices) - {"cpu"})
    return {_VARIABLE: "\n".join(f"{folder}/{device}.claim" for device in gpus)}


class GpuClaim:
    """The claims that this process's environment names. Without any, it does nothing."""

    def __init__(self) -> None:
        self._untils_s = [*map(_mapped, os.environ.get(_VARIABLE, "").splitlines())]

    def set(self, claimed: bool) -> None:
        for until_s in self._untils_s:
            until_s[0] = time.monotonic() + _LEASE_S if claimed else 0.0

    def is_set(self) -> bool:
        return any(time.monotonic() < until_s[0] for until_s in self._untils_s)


def _mapped(path: str) -> "memoryview[float]":
    with open(path, "a+b") as file:  # whichever service starts first creates it
        file.truncate(8)
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
