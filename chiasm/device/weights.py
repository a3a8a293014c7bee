"""Reads tensors, or slices of them, from a checkpoint's weight files."""

import logging
import pickle
import time
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from chiasm.core.errors import FatalError
from chiasm.models import ModelSpec
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.shapes import stored_shapes
from chiasm.models.tensors import Shape

log = logging.getLogger(__name__)

# Buffers that older transformers saved, and an alias of Phi-3-vision's embedding.
_NOT_WEIGHTS = ("rotary_emb.inv_freq", "embeddings.position_ids", "embed_tokens.wte.weight")
_PACKED = (".qweight", ".qzeros")


class Weights:
    """Refuses a checkpoint with a missing, unexpected or misshapen tensor."""

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._model = checkpoint.name
        self._shapes = stored_shapes(spec)
        self._stored: dict[str, tuple[Path, str]] = {}
        self._path: Path | None = None
        self._mapped: dict[str, Tensor] = {}
        for path in checkpoint.fetch_weights():
            for stored, tensor in self._file(path).items():
                if not stored.endswith(_NOT_WEIGHTS):
                    name = spec.canonical_name(stored)
                    self._check(stored, tensor, self._shapes.get(name))
                    self._stored[name] = (path, stored)
        optional = {spec.decoder.tensors["head"]} if spec.decoder.may_tie_head else set()
        self._refuse("lacks", self._shapes.keys() - optional - self._stored.keys())
        self._refuse("has unexpected", self._stored.keys() - self._shapes.keys())

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, *part: range) -> Tensor:
        """The tensor on the device, cut to a range of each leading axis. Floats take the dtype."""
        return self.read_as_stored(name, *part).to(self.dtype)

    def read_as_stored(self, name: str, *part: range) -> Tensor:
        path, stored = self._stored[name]
        tensor = self._file(path)[stored].reshape(self._shapes[name])
        tensor = tensor[tuple(slice(axis.start, axis.stop) for axis in part)]
        # The copy lets go of the file's mapping.
        return tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def _file(self, path: Path) -> dict[str, Tensor]:
        """Keeps one file mapped at a time, so that host memory stays near one shard."""
        if path != self._path:
            self._mapped = {}
            self._path, self._mapped = path, _map(path)
        return self._mapped

    def _check(self, stored: str, tensor: Tensor, shape: Shape | None) -> None:
        if shape is None:
            return
        # Layouts differ in the axes of length one that they put in front.
        if tensor.shape != (1,) * (tensor.ndim - len(shape)) + shape:
            raise FatalError(
                f"In {self._model}, tensor {stored} has shape {list(tensor.shape)}, but "
                f"config.json implies {list(shape)}."
            )
        plain = tensor.is_floating_point() and tensor.itemsize > 1
        if not (tensor.dtype == torch.int32 if stored.endswith(_PACKED) else plain):
            raise FatalError(f"In {self._model}, tensor {stored} is {tensor.dtype}.")

    def _refuse(self, verb: str, names: Iterable[str]) -> None:
        if listed := sorted(names):
            more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
            raise FatalError(
                f"{self._model} {verb} tensors: {', '.join(listed[:3])}{more}. Its weights do not "
                "match its config.json."
            )


def _map(path: Path) -> dict[str, Tensor]:
    """A file's tensors, whose bytes are read only when they are used."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        content = None
    except Exception as error:  # the unpickler raises whatever its input leads it to
        raise FatalError(
            f"{path} ({path.stat().st_size} bytes) is truncated or corrupt: {error}. "
            "Delete it and download it again."
        ) from None
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise FatalError(
            f"{path} is corrupt, or holds something other than named tensors, which Chiasm never "
            "unpickles."
        )
    return {name: tensor.detach() for name, tensor in content.items()}


def with_progress(layers: int, what: str) -> Iterator[int]:
    """Counts through the layers, and logs how far it is every few seconds."""
    logged = time.monotonic()
    for layer in range(layers):
        if time.monotonic() - logged > 3:
            logged = time.monotonic()
            log.info("loading the %s: layer %d of %d", what, layer + 1, layers)
        yield layer
