"""Takes image rows from the arena to the device."""

import contextlib
import logging

import torch
from torch import Tensor

from chiasm.device.copier import Copier
from chiasm_llm.arena import Arena
from chiasm_llm.scheduling.step import Features, Step

log = logging.getLogger(__name__)


class FeatureReader:
    """Copies a step's feature rows from the shared pages into the model's inputs."""

    def __init__(self, arena: Arena, device: torch.device) -> None:
        self._pages = torch.from_numpy(arena)
        self._copier = Copier(device)
        # Pinned pages are read by the GPU in its own time; others make the host wait for it.
        if device.type == "cuda" and int(
            torch.cuda.cudart().cudaHostRegister(self._pages.data_ptr(), arena.nbytes, 0)
        ):
            log.warning("the feature buffer cannot be pinned, which slows steps with images")
            with contextlib.suppress(RuntimeError):  # the next launch reports that error again
                torch.ones(1, device=device)

    def fill(self, step: Step, embeddings: Tensor, deepstack: Tensor) -> None:
        hidden = embeddings.shape[1]
        uploaded = self._copier.upload([self._rows(features) for features in step.features])
        for features, rows in zip(step.features, uploaded, strict=True):
            at = slice(features.row, features.row + features.count)
            embeddings[at] = rows[:, :hidden]
            if deepstack.numel():
                deepstack[at] = rows[:, hidden:].unflatten(1, (-1, hidden))

    def _rows(self, features: Features) -> Tensor:
        if features.float32 is None:
            rows = self._pages[features.page]
        else:
            rows = torch.frombuffer(bytearray(features.float32), dtype=torch.float32)
            rows = rows.view(-1, self._pages.shape[-1])
        return rows[features.offset : features.offset + features.count]
