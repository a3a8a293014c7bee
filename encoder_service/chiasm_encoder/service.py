"""Starts an encoder, serves with it, and drains it."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from chiasm.core.errors import FatalError
from chiasm.core.media import Workers
from chiasm.device.adapters import AdapterWeights
from chiasm.device.hardware import choose_dtype, open_device, out_of_memory, require_kernels
from chiasm.device.weights import Weights
from chiasm.models import ModelSpec, describe
from chiasm.models.adapters import Adapters, open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.observe.metrics import Metrics
from chiasm.observe.observer import observing
from chiasm.options import CommonOptions, ComputeOptions, EncoderOptions
from chiasm.options.tls import tls_between_services
from chiasm.planning.encoder_memory import workspace_bytes
from chiasm.planning.placement import count_gpus, place
from chiasm.runtime import heap
from chiasm.transport.rpc import Server
from chiasm_encoder.batcher import Batcher
from chiasm_encoder.cache import LruCache
from chiasm_encoder.canary import watch_for_drift
from chiasm_encoder.encoder import RENDER_THREADS, Encoder
from chiasm_encoder.files import FileStore
from chiasm_encoder.preprocessor import Preprocessor
from chiasm_encoder.runner import Rows, TowerRunner
from chiasm_encoder.servicer import SERVICE, Servicer
from chiasm_encoder.shards import tower_only
from chiasm_encoder.tower import VisionTower, load_tower
from chiasm_encoder.tower.selection import select_tower_kernels

log = logging.getLogger(__name__)

_NO_ADAPTERS = Adapters()


class Loaded(NamedTuple):
    """An encoder, and what start-up found out about it."""

    encoder: Encoder
    dtype: str
    # The kernels that failed their check, each with the reason.
    fallbacks: dict[str, str]
    # By each LoRA adapter's name, its number in the tower: 0 if it changes only the decoder.
    adapters: dict[str, int]


async def serve(
    model: str,
    listen: str,
    monitor: str | None,
    common: CommonOptions,
    compute: ComputeOptions,
    own: EncoderOptions,
) -> None:
    async with observing("encoder", common, monitor) as observer:
        checkpoint = await asyncio.to_thread(Checkpoint.open, model, common.revision)
        spec = describe(checkpoint)
        server = Server(SERVICE, listen, tls_between_services(common))
        servicer = Servicer(
            server, spec.feature_width, observer, batch_invariant=compute.batch_invariant
        )
        observer.problem = lambda: server.problem
        await server.start()
        checkpoint = await asyncio.to_thread(tower_only, checkpoint, spec)
        identity = await asyncio.to_thread(checkpoint.identity, weights=True)
        adapters = await asyncio.to_thread(open_adapters, common.adapters())
        identity = await asyncio.to_thread(adapters.identify, identity)
        loaded = await asyncio.to_thread(load, checkpoint, spec, compute, own, adapters)
        encoder, dtype, fallbacks, _ = loaded
        servicer.attach(encoder, identity, fallbacks, loaded.adapters)
        observer.problem = lambda: server.problem or encoder.batcher.problem
        _publish(encoder, fallbacks, observer.metrics)
        heap.freeze()
        working = asyncio.gather(
            encoder.batcher.run(),
            watch_for_drift(encoder, own.encoder_quantization or dtype, compute.canary_interval),
        )
        await server.accept()
        log.info(
            "ready%s", f", with slow fallbacks for {', '.join(fallbacks)}" if fallbacks else ""
        )
        try:
            await asyncio.shield(working)
        except asyncio.CancelledError:
            await server.refuse("shutting down")
            await server.grpc.stop(common.drain_timeout)
        finally:
            encoder.files.workers.close()


def _publish(encoder: Encoder, fallbacks: dict[str, str], metrics: Metrics) -> None:
    watch = metrics.watch
    watch("tiles_waiting", "Tiles that calls wait for.", lambda: encoder.tiles_waiting)
    watch("tiles_total", "Tiles that calls asked for.", lambda: encoder.tiles_asked)
    watch("tiles_cached_total", "Those found in the cache.", lambda: encoder.tiles_cached)
    watch("tiles_encoded_total", "Tiles through the tower.", lambda: encoder.tiles_encoded)
    watch("cache_bytes", "Bytes in the feature cache.", lambda: encoder.cache.size_bytes)
    watch("kernel_fallbacks", "Kernels that run as slower PyTorch code.", lambda: len(fallbacks))


def load(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    compute: ComputeOptions,
    own: EncoderOptions,
    adapters: Adapters = _NO_ADAPTERS,
) -> Loaded:
    """Builds an encoder, warmed up. It serves once its batcher runs."""
    vision = spec.vision
    if vision is None:
        raise FatalError(f"{checkpoint.name} is a text-only model, which needs no encoder.")
    flag = "--encoder-device" if own.encoder_device else "--device"
    choice = own.encoder_device or compute.device
    (name,) = place(choice, 1, 0 if choice == "cpu" else count_gpus(), flag)
    device = open_device(name)
    dtype = choose_dtype(own.encoder_dtype or compute.dtype, device)
    dtype_name = str(dtype).removeprefix("torch.")
    log.info("loading the vision tower on %s in %s", device, dtype_name)
    kernels = select_tower_kernels(vision, device, dtype)
    on_gpu, fp8 = device.type == "cuda", own.encoder_quantization == "fp8"
    try:
        weights = Weights(checkpoint, spec, device, dtype)
        lora = AdapterWeights(adapters, spec, device, dtype)
        tower = load_tower(vision, spec.decoder.hidden, weights, kernels, lora, fp8=fp8)
        separators = [_separators(tower, number) for number in range(1 + len(adapters))]
        if compute.require_kernels:
            require_kernels(kernels.fallbacks)
        graphs = kernels.capturable and not compute.eager_mode
        runner = TowerRunner(
            tower, bucketed=on_gpu, graphs=graphs, batch_invariant=compute.batch_invariant
        )
        if on_gpu and (workspace := workspace_bytes(spec, dtype.itemsize)):
            _reserve(workspace, device)
    except torch.OutOfMemoryError:
        raise out_of_memory(
            "The vision tower", device, "Free that GPU, or choose another with --encoder-device."
        ) from None
    threads = min(8, os.cpu_count() or 1)
    pool = partial(ThreadPoolExecutor, initializer=open_device, initargs=(name,))
    encoder = Encoder(
        vision,
        separators,
        Preprocessor(vision, device, kernels),
        Batcher(runner, compute.stall_timeout),
        LruCache(own.feature_cache_mib << 20),
        FileStore(Workers(threads + 1)),
        pool(threads, "decode"),
        pool(RENDER_THREADS, "render"),
    )
    numbers = {a.name: n if lora.adapts_tower(n) else 0 for n, a in enumerate(adapters, 1)}
    return Loaded(encoder, dtype_name, kernels.fallbacks, numbers)


def _separators(tower: VisionTower, adapter: int) -> Rows:
    tower.use_adapter(adapter)
    rows = tower.separators().float().cpu()
    tower.use_adapter(0)
    return (rows.half() if rows.half().isfinite().all() else rows).numpy()


def _reserve(size_bytes: int, device: torch.device) -> None:
    """Leaves this much in torch's allocator, where an LLM rank that starts later cannot take it.

    It must follow the last graph capture, which would hand it back.
    """
    torch.cuda.empty_cache()
    torch.empty(size_bytes, dtype=torch.uint8, device=device)
