"""Reads tensors, or slices of them, from a checkpoint's weight files."""

import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from chiasm.checkpoint import Checkpoint
from chiasm.errors import FatalError
from chiasm.models import ModelSpec

log = logging.getLogger(__name__)


class Weights:
    """Refuses a checkpoint with a missing, unexpected or misshapen tensor."""

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._model = checkpoint.name
        self._stored: dict[str, tuple[Path, str]] = {}
        self._open: tuple[Path, Any] | None = None
        for path in checkpoint.fetch_weights():
            for name in self._file(path).keys():  # noqa: SIM118 (not a dict)
                self._stored[spec.canonical_name(name)] = (path, name)
        required, optional = spec.tensor_names()
        self._refuse("lacks", required - self._stored.keys())
        self._refuse("has unexpected", self._stored.keys() - required - optional)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(
        self, name: str, shape: tuple[int, ...], part: range | None = None, axis: int = 0
    ) -> torch.Tensor:
        """The tensor, or its `part` along `axis`, on the device and in the dtype."""
        path, stored_name = self._stored[name]
        stored = self._file(path).get_slice(stored_name)
        if tuple(stored.get_shape()) != shape:
            raise FatalError(
                f"In {self._model}, tensor {stored_name} has shape {stored.get_shape()}, but "
                f"config.json implies {list(shape)}."
            )
        index = slice(None) if part is None else slice(part.start, part.stop)
        tensor: torch.Tensor = stored[(slice(None),) * axis + (index,)]
        if not tensor.is_floating_point():
            raise FatalError(f"In {self._model}, tensor {stored_name} is {tensor.dtype}.")
        # The copy lets go of the file's mapping.
        return tensor.to(self.device, copy=True).to(self.dtype).contiguous()

    def _file(self, path: Path) -> Any:
        """Keeps one file mapped at a time, so that host memory stays near one shard."""
        if self._open is None or self._open[0] != path:
            try:
                self._open = (path, safe_open(path, "pt"))
            except (SafetensorError, OSError) as error:
                raise FatalError(
                    f"{path} ({path.stat().st_size} bytes) is truncated or corrupt: {error}. "
                    "Delete it and download it again."
                ) from None
        return self._open[1]

    def _refuse(self, verb: str, names: Iterable[str]) -> None:
        if listed := sorted(names):
            more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
            raise FatalError(
                f"{self._model} {verb} tensors: {', '.join(listed[:3])}{more}. Its weights do not "
                "match its config.json."
            )


def with_progress(layers: int, what: str) -> Iterator[int]:
    """Counts through the layers, and logs how far it is every few seconds."""
    logged = time.monotonic()
    for layer in range(layers):
        if time.monotonic() - logged > 3:
            logged = time.monotonic()
            log.info("loading the %s: layer %d of %d", what, layer + 1, layers)
        yield layer
