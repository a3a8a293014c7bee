"""Runs batches of tiles through the tower, and checks what comes out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.device.copier import Copier
from chiasm.device.hardware import open_device
from chiasm_encoder.tower import Tower

# One tile's feature rows, [rows, columns], in fp16 or fp32.
Rows = npt.NDArray[np.floating]

_FLOAT16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class _Outputs:
    features: Tensor
    halved: Tensor
    # [tiles, 2]: the largest magnitude after the tower, and after the projector.
    peaks: Tensor


@dataclass(frozen=True)
class Launched:
    """A batch whose `halved` and `peaks` are on their way to the host until `event`."""

    outputs: _Outputs
    event: torch.cuda.Event | None

    def ready(self) -> bool:
        return self.event is None or self.event.query()


class TowerRunner:
    """On a GPU, replays one CUDA graph for each batch size. Use it from one thread."""

    def __init__(self, tower: Tower, *, graphs: bool) -> None:
        self._tower = tower
        self._on_gpu = tower.device.type == "cuda"
        self._copier = Copier(tower.device)
        # Larger batches are hardly faster per tile, and their first rows would reach prefill later.
        self.max_tiles = 8 if self._on_gpu else 1
        # Grows while a batch makes progress; the watchdog reads it.
        self.progress = 0
        px = tower.spec.tile_px
        self._pixels = torch.randint(
            256, (self.max_tiles, px, px, 3), dtype=tower.pixel_dtype, device=tower.device
        )
        self.blank = torch.full_like(self._pixels[0], 128)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, _Outputs]] = {}
        self._warm_up(graphs)

    def attach(self) -> None:
        """Makes the tower's device the calling thread's."""
        open_device(str(self._tower.device))

    @torch.inference_mode()
    def launch(self, tiles: Sequence[Tensor]) -> Launched:
        torch.stack(list(tiles), out=self._pixels[: len(tiles)])
        if len(tiles) in self._graphs:
            graph, outputs = self._graphs[len(tiles)]
            graph.replay()
        else:
            outputs = self._forward(len(tiles))
        # The next replay overwrites a graph's outputs, so each is copied.
        on_host, event = self._copier.download([outputs.halved.clone(), outputs.peaks.clone()])
        return Launched(_Outputs(outputs.features.clone(), *on_host), event)

    def collect(self, launched: Launched) -> Iterator[Rows | ChiasmError]:
        """Waits for the batch, and yields each tile's result."""
        if launched.event is not None:
            launched.event.synchronize()
        self.progress += 1
        outputs = launched.outputs
        halved = outputs.halved.numpy()
        for index, (after_tower, after_projector) in enumerate(outputs.peaks.tolist()):
            if not math.isfinite(after_tower):
                yield self._fault("vision tower")
            elif not math.isfinite(after_projector):
                yield self._fault("projector")
            elif after_projector > _FLOAT16_MAX:
                yield outputs.features[index].float().cpu().numpy()
            else:
                # Pinning new memory takes milliseconds, so the cache must not keep this buffer.
                yield halved[index].copy()

    def _forward(self, tiles: int) -> _Outputs:
        tower = self._tower
        patches = tower.transform(tower.embed(self._pixels[:tiles]), self._advance)
        features = tower.project(patches)
        peaks = torch.stack([x.abs().amax((1, 2)).float() for x in (patches, features)], 1)
        return _Outputs(features, features.half(), peaks)

    def _advance(self) -> None:
        self.progress += 1

    def _fault(self, stage: str) -> ChiasmError:
        dtype = str(self._tower.dtype).removeprefix("torch.")
        remedy = "Try --encoder-dtype float32."
        if dtype == "float32":
            remedy = "--encoder-dtype float32 is already in use, so check the weights."
        message = f"the {stage} produced NaN or infinity in {dtype}. {remedy}"
        return ChiasmError(Code.NUMERIC_FAULT, message)

    @torch.inference_mode()
    def _warm_up(self, graphs: bool) -> None:
        """Sees every batch size once, because cuDNN plans each shape on first use."""
        if self._on_gpu:
            pool = torch.cuda.graph_pool_handle()
            for tiles in range(self.max_tiles, 0, -1):
                self._forward(tiles)
                if graphs:
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool):
                        self._graphs[tiles] = (graph, self._forward(tiles))
            # Two batches at once, as in service, which pins the buffers for both.
            for tiles in range(1, self.max_tiles + 1):
                list(self.collect([self.launch([self.blank] * tiles) for _ in range(2)][-1]))
        (result,) = self.collect(self.launch([self.blank]))
        if isinstance(result, ChiasmError):
            raise FatalError(f"The encoder failed its self-test on a grey tile: {result}")
