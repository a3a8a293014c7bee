"""Finds tensors in a checkpoint's weight files, and maps them without reading their bytes."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from chiasm.core.errors import FatalError
from chiasm.models import ModelSpec
from chiasm.models.checkpoint import Checkpoint

# Buffers that older transformers saved, an alias of Phi-3-vision's embedding, and the calibrated
# scales of activations, which Chiasm finds anew at each step.
_NOT_WEIGHTS = (
    "rotary_emb.inv_freq",
    "embeddings.position_ids",
    "embed_tokens.wte.weight",
    ".input_scale",
    ".k_scale",
    ".v_scale",
)
_FUSED_EXPERTS = re.compile(r"(.*\.experts\.)(gate_up|down)_proj(?:\.weight)?(_scale_inv|_scale)?")


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies. One expert's may be a part of a tensor that holds them all."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    expert: int | None = None
    transposed: bool = False
    first_row: int = 0


class TensorFiles:
    """A checkpoint's tensors by their canonical names, with every expert's by itself."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._checkpoint = checkpoint
        self._path: Path | None = None
        self._mapped: dict[str, Tensor] = {}
        found = {
            spec.canonical_name(name): StoredTensor(path, name, tuple(tensor.shape), tensor.dtype)
            for path in checkpoint.fetch_weights()
            for name, tensor in self._file(path).items()
            if not name.endswith(_NOT_WEIGHTS) and not name.startswith(spec.unused_prefixes)
        }
        self.tensors = dict(_with_single_experts(found, spec.decoder.hidden))

    def view(self, name: str) -> Tensor:
        """The tensor in the file's mapping. Copy what you keep."""
        stored = self.tensors[name]
        tensor = self._file(stored.path)[stored.name]
        if stored.expert is None:
            return tensor
        matrix = tensor[stored.expert].T if stored.transposed else tensor[stored.expert]
        return matrix.narrow(0, stored.first_row, stored.shape[0])

    def _file(self, path: Path) -> dict[str, Tensor]:
        """Keeps one file mapped at a time, so that host memory stays near one shard."""
        if path != self._path:
            self._mapped = {}
            self._path, self._mapped = path, map_tensors(path, self._checkpoint)
        return self._mapped


def map_tensors(path: Path, owner: Checkpoint) -> dict[str, Tensor]:
    """The tensors of one of `owner`'s files, in the file's mapping."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        content = None
    except Exception as error:  # the unpickler raises whatever its input leads it to
        problem = f"({path.stat().st_size} bytes) is truncated or corrupt: {error}"
        raise owner.damaged(path, problem) from None
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise FatalError(
            f"{path} is corrupt, or holds something other than named tensors, which Chiasm "
            "never unpickles."
        )
    return {name: tensor.detach() for name, tensor in content.items()}


def _with_single_experts(
    found: dict[str, StoredTensor], hidden: int
) -> Iterator[tuple[str, StoredTensor]]:
    """Fused experts are [experts, outputs, inputs] or, in Qwen3-VL's releases, inputs first."""
    fused = {
        name: match
        for name, stored in found.items()
        if len(stored.shape) == 3 and (match := _FUSED_EXPERTS.fullmatch(name))
    }
    # One of the two matrices may be square, but never both.
    transposed = any(
        found[name].shape[1 if match[2] == "down" else 2] != hidden
        for name, match in fused.items()
        if not match[3]
    )
    for name, stored in found.items():
        if name not in fused:
            yield name, stored
            continue
        prefix, roles, suffix = fused[name].groups("")
        rows, columns = stored.shape[:0:-1] if transposed else stored.shape[1:]
        rows //= len(roles.split("_"))
        one = replace(stored, shape=(rows, columns), transposed=transposed)
        for expert in range(stored.shape[0]):
            for place, role in enumerate(roles.split("_")):
                part = replace(one, expert=expert, first_row=place * rows)
                yield f"{prefix}{expert}.{role}_proj.weight{suffix}", part
