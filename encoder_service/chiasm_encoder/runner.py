"""Runs batches of tiles through the tower, and checks what comes out."""

from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.device.copier import Copier
from chiasm.device.hardware import open_device
from chiasm.planning.encoder_memory import CHUNK_ROWS
from chiasm_encoder.tower import Encoded, VisionTower
from chiasm_encoder.tower.tables import MAX_TILES_IN_BATCH

# One tile's feature rows, [rows, columns], in fp16 or fp32.
Rows = npt.NDArray[np.floating]
TileResult = Rows | ChiasmError

_FLOAT16_MAX = torch.finfo(torch.float16).max
# Past the last bucket, sizes are multiples of this, so that they need no new kernel variant.
_ROW_ALIGNMENT = 64
# A large tile's features are copied to the host in steps of this many bytes: a few milliseconds.
_DOWNLOAD_BYTES = 16 << 20
# One thread takes over 2 ms to copy a photo's features, and prefill waits for that. So up to this
# many threads share a tile, if each then has at least this many bytes.
_COPY_THREADS, _COPY_BYTES = 4, 2 << 20


@dataclass(frozen=True)
class Launched:
    """A batch that the device may still be computing."""

    # For each tile, the memory that will keep its feature rows.
    results: list[Future[Rows]]
    # On the device, in the tower's dtype.
    features: Tensor
    # On the host, and complete at `event`.
    on_host: Tensor
    peaks: Tensor
    event: torch.cuda.Event | None

    def ready(self) -> bool:
        return self.event is None or self.event.query()


@dataclass(frozen=True)
class _Graph:
    """A captured forward pass, and the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Encoded


class TowerRunner:
    """Runs a vision tower. Use it from one thread, in `torch.inference_mode`.

    If `bucketed`, as on a GPU, a batch is padded to one of the tower's buckets, and with `graphs`
    each bucket replays a CUDA graph. Otherwise a batch is one tile: a CPU gains nothing from more.

    With `batch_invariant` a batch is one tile too. Every shape, and so every kernel's order of
    sums, then follows from that tile alone.
    """

    # A tile of more feature rows is for `run_in_steps`, not for a batch.
    large_rows = CHUNK_ROWS

    def __init__(
        self, tower: VisionTower, *, bucketed: bool, graphs: bool, batch_invariant: bool = False
    ) -> None:
        self.tower = tower
        self._buckets = tower.buckets if bucketed else ()
        # The budget of a batch. A batch of one tile may exceed its rows.
        self.batch_rows = tower.buckets[-1]
        self.batch_tiles = MAX_TILES_IN_BATCH if bucketed and not batch_invariant else 1
        # Grows with each step of the tower; the watchdog reads it.
        self.progress = 0
        self._on_gpu = tower.device.type == "cuda"
        # A float32 tower of native resolution keeps its precision: rounding its features can change
        # which experts the decoder routes them to.
        exact = tower.dtype == torch.float32 and tower.spec.tile_px is None
        self._host_dtype = torch.float32 if exact else torch.float16
        self._copier = Copier(tower.device)
        self._copy_pool = ThreadPoolExecutor(_COPY_THREADS - 1, "copy")
        self._graphs: dict[int, _Graph] = {}
        # The smallest bucket's one tile, and its feature rows.
        self.grey = tower.grey_tiles(tower.buckets[0])[0], tower.buckets[0]
        with torch.inference_mode():
            if self._on_gpu:
                self._warm_up(graphs)
            self._self_test()

    def attach(self) -> None:
        """Makes the tower's device the calling thread's."""
        open_device(str(self.tower.device))

    @torch.inference_mode()
    def launch(self, tiles: Sequence[Tensor], adapter: int = 0) -> Launched:
        """On a GPU this returns before the batch is computed."""
        self.tower.use_adapter(adapter)
        rows = [self.tower.rows(tile) for tile in tiles]
        total = sum(rows)
        inputs = self.tower.pack(tiles, padded := self._padded(total))
        if graph := self._graphs.get(padded):
            for target, source in zip(graph.inputs, inputs, strict=True):
                target.copy_(source)
            graph.graph.replay()
            # The next replay overwrites the outputs.
            features, peaks = (output[:total].clone() for output in graph.outputs)
        else:
            features, peaks = (output[:total] for output in self._forward(inputs))
        (on_host, peaks), event = self._copier.download([features.to(self._host_dtype), peaks])
        # Pinning new memory takes milliseconds, so the cache must not keep `on_host`. Faulting in
        # the pages of its copies takes longer than copying, so threads do that while the GPU works.
        columns, dtype = on_host.shape[1], on_host.numpy().dtype
        results = [self._copy_pool.submit(_faulted_in, (n, columns), dtype) for n in rows]
        return Launched(results, features, on_host, peaks, event)

    @torch.inference_mode()
    def collect(self, launched: Launched) -> Iterator[TileResult]:
        """Waits for the batch, and yields each tile's result."""
        if launched.event is not None:
            launched.event.synchronize()
        self.progress += 1
        peaks, first = launched.peaks.numpy(), 0
        for result in map(Future.result, launched.results):
            rows, first = slice(first, first + len(result)), first + len(result)
            if fault := self._fault(peaks[rows]):
                yield fault
            elif peaks[rows, 1].max() > _FLOAT16_MAX:
                yield launched.features[rows].float().cpu().numpy()
            else:
                yield self._copy(result, launched.on_host[rows].numpy())

    def run_in_steps(self, tile: Tensor, adapter: int = 0) -> Generator[None, None, TileResult]:
        """Encodes one large tile, pausing after each step so that batches can run in between.

        The host stays one step ahead of the GPU, so such a batch queues behind one step only.
        """
        total = self.tower.rows(tile)
        steps = self.tower.forward(self.tower.pack([tile], self._padded(total)))
        previous = None
        while True:
            self.tower.use_adapter(adapter)  # a batch in between may have had another
            try:
                next(steps)
            except StopIteration as end:
                features, peaks = (output[:total] for output in end.value)
                return (yield from self._download_in_steps(features, peaks.cpu().numpy()))
            if self._on_gpu:
                event = torch.cuda.current_stream(self.tower.device).record_event()
                if previous is not None:
                    previous.synchronize()
                previous = event
            self.progress += 1
            yield

    def _download_in_steps(
        self, features: Tensor, peaks: npt.NDArray[np.float32]
    ) -> Generator[None, None, TileResult]:
        """Into pageable memory: torch would never give back so large a pinned buffer."""
        if fault := self._fault(peaks):
            return fault
        in_float32 = self._host_dtype == torch.float32 or peaks[:, 1].max() > _FLOAT16_MAX
        rows = np.empty(features.shape, "f4" if in_float32 else "f2")
        step = max(1, _DOWNLOAD_BYTES // rows[0].nbytes)
        parts = zip(torch.from_numpy(rows).split(step), features.split(step), strict=True)
        for target, source in parts:
            target.copy_(source.to(target.dtype))
            self.progress += 1
            yield
        return rows

    def _copy(self, target: Rows, source: Rows) -> Rows:
        count = min(_COPY_THREADS, max(1, target.nbytes // _COPY_BYTES))
        own, *others = zip(
            np.array_split(target, count), np.array_split(source, count), strict=True
        )
        copies = [self._copy_pool.submit(np.copyto, *part) for part in others]
        np.copyto(*own)
        for copy in copies:
            copy.result()
        return target

    def _padded(self, rows: int) -> int:
        if not self._buckets:
            return rows
        if rows > self._buckets[-1]:
            return rows + -rows % _ROW_ALIGNMENT
        return self._buckets[bisect_left(self._buckets, rows)]

    def _forward(self, inputs: Sequence[Tensor]) -> Encoded:
        steps = self.tower.forward(inputs)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                encoded: Encoded = end.value
                return encoded
            self.progress += 1

    def _fault(self, peaks: npt.NDArray[np.float32]) -> ChiasmError | None:
        tower_is_finite, projector_is_finite = (np.isfinite(stage).all() for stage in peaks.T)
        if tower_is_finite and projector_is_finite:
            return None
        stage = "projector" if tower_is_finite else "vision tower"
        dtype = str(self.tower.dtype).removeprefix("torch.")
        remedy = "Try --encoder-dtype float32."
        if dtype == "float32":
            remedy = "--encoder-dtype float32 is already in use, so check the weights."
        message = f"the {stage} produced NaN or infinity in {dtype}. {remedy}"
        return ChiasmError(Code.NUMERIC_FAULT, message)

    def _warm_up(self, graphs: bool) -> None:
        """Runs every bucket, so that no request waits for a kernel to be compiled or planned."""
        tower = self.tower
        pool = torch.cuda.graph_pool_handle()
        # The largest comes first, and the others fit in its memory.
        for rows in reversed(self._buckets):
            inputs = tower.pack(tower.grey_tiles(rows), rows)
            outputs = self._forward(inputs)
            if graphs:
                self._capture(inputs, outputs, pool)
        sizes = list(self._buckets)
        if tower.spec.tile_px is None:
            sizes.append(self.large_rows)
        # Two batches at once, as in service, which pins the host buffers for both.
        for rows in sizes:
            list(self.collect([self.launch(tower.grey_tiles(rows)) for _ in range(2)][-1]))
        if tower.spec.tile_px is None:
            list(self.run_in_steps(tower.grey_tiles(self.large_rows + 1)[0]))

    def _capture(self, inputs: list[Tensor], outputs: Encoded, pool: Any) -> None:
        """All graphs use the largest one's inputs and outputs: their own would take gigabytes."""
        rows = len(outputs.features)
        if largest := self._graphs.get(self._buckets[-1]):
            inputs = [whole[: len(x)] for whole, x in zip(largest.inputs, inputs, strict=True)]
            outputs = Encoded(largest.outputs.features[:rows], largest.outputs.peaks[:rows])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            for target, source in zip(outputs, self._forward(inputs), strict=True):
                target.copy_(source)
        self._graphs[rows] = _Graph(graph, inputs, outputs)

    def _self_test(self) -> None:
        (result,) = self.collect(self.launch([self.grey[0]]))
        if isinstance(result, ChiasmError):
            raise FatalError(f"The encoder failed its self-test on a grey tile: {result}")


def _faulted_in(shape: tuple[int, int], dtype: np.dtype[np.floating]) -> Rows:
    """`np.zeros` would leave each page to its first write."""
    return np.full(shape, 0, dtype)
