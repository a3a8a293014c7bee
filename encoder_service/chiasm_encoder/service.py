"""Starts an encoder, serves with it, and drains it."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from chiasm.core.errors import FatalError
from chiasm.device.hardware import choose_dtype, open_device, out_of_memory, require_kernels
from chiasm.device.weights import Weights
from chiasm.models import ModelSpec, describe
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
from chiasm_encoder.cache import FeatureCache
from chiasm_encoder.canary import watch_for_drift
from chiasm_encoder.encoder import Encoder
from chiasm_encoder.preprocessor import Preprocessor
from chiasm_encoder.runner import TowerRunner
from chiasm_encoder.servicer import SERVICE, Servicer
from chiasm_encoder.tower import load_tower
from chiasm_encoder.tower.selection import select_tower_kernels

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """An encoder, and what start-up found out about it."""

    encoder: Encoder
    dtype: str
    # The kernels that failed their check, each with the reason.
    fallbacks: dict[str, str]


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
        servicer = Servicer(server, spec.feature_width, observer)
        observer.problem = lambda: server.problem
        await server.start()
        identity = await asyncio.to_thread(checkpoint.identity, weights=True)
        encoder, dtype, fallbacks = await asyncio.to_thread(load, checkpoint, spec, compute, own)
        servicer.attach(encoder, identity, fallbacks)
        observer.problem = lambda: server.problem or encoder.batcher.problem
        _publish(encoder, fallbacks, observer.metrics)
        heap.freeze()
        working = asyncio.gather(
            encoder.batcher.run(), watch_for_drift(encoder, dtype, compute.canary_interval)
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


def _publish(encoder: Encoder, fallbacks: dict[str, str], metrics: Metrics) -> None:
    watch = metrics.watch
    watch("tiles_waiting", "Tiles that calls wait for.", lambda: encoder.tiles_waiting)
    watch("tiles_total", "Tiles that calls asked for.", lambda: encoder.tiles_asked)
    watch("tiles_cached_total", "Those found in the cache.", lambda: encoder.tiles_cached)
    watch("tiles_encoded_total", "Tiles through the tower.", lambda: encoder.tiles_encoded)
    watch("cache_bytes", "Bytes in the feature cache.", lambda: encoder.cache.size_bytes)
    watch("kernel_fallbacks", "Kernels that run as slower PyTorch code.", lambda: len(fallbacks))


def load(
    checkpoint: Checkpoint, spec: ModelSpec, compute: ComputeOptions, own: EncoderOptions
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
    on_gpu = device.type == "cuda"
    try:
        weights = Weights(checkpoint, spec, device, dtype)
        tower = load_tower(vision, spec.decoder.hidden, weights, kernels)
        if compute.require_kernels:
            require_kernels(kernels.fallbacks)
        graphs = kernels.capturable and not compute.eager_mode
        runner = TowerRunner(tower, bucketed=on_gpu, graphs=graphs)
        if on_gpu and (workspace := workspace_bytes(spec, dtype.itemsize)):
            _reserve(workspace, device)
    except torch.OutOfMemoryError:
        raise out_of_memory(
            "The vision tower", device, "Free that GPU, or choose another with --encoder-device."
        ) from None
    threads = min(8, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads, "decode", initializer=open_device, initargs=(name,))
    separators = tower.separators.float().cpu()
    if separators.half().isfinite().all():
        separators = separators.half()
    encoder = Encoder(
        vision,
        separators.numpy(),
        Preprocessor(vision, device, kernels),
        Batcher(runner, compute.stall_timeout),
        FeatureCache(own.feature_cache_mib << 20),
        pool,
    )
    return Loaded(encoder, dtype_name, kernels.fallbacks)


def _reserve(size_bytes: int, device: torch.device) -> None:
    """Leaves this much in torch's allocator, where an LLM rank that starts later cannot take it.

    It must follow the last graph capture, which would hand it back.
    """
    torch.cuda.empty_cache()
    torch.empty(size_bytes, dtype=torch.uint8, device=device)
