"""Starts an encoder, serves with it, and drains it."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import torch

from chiasm.core.errors import FatalError
from chiasm.device.hardware import choose_dtype, open_device, out_of_memory
from chiasm.device.weights import Weights
from chiasm.models import ModelSpec, describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.observe.metrics import Metrics
from chiasm.observe.observer import observing
from chiasm.options import CommonOptions, ComputeOptions, EncoderOptions
from chiasm.options.tls import tls_between_services
from chiasm.planning.placement import count_gpus, place
from chiasm.runtime import heap
from chiasm.transport.rpc import Server
from chiasm_encoder.batcher import Batcher
from chiasm_encoder.cache import FeatureCache
from chiasm_encoder.encoder import Encoder
from chiasm_encoder.preprocessor import Preprocessor
from chiasm_encoder.runner import TowerRunner
from chiasm_encoder.servicer import SERVICE, Servicer
from chiasm_encoder.tower import Tower
from chiasm_kernels import Probes, select_kernels

log = logging.getLogger(__name__)

# On a GPU, memory for the cache and for messages in flight is taken at start-up, up to a limit.
_MESSAGES_MIB, _MOST_RESERVED_MIB = 64, 1024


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
        servicer = Servicer(server, spec.decoder.hidden, observer)
        observer.problem = lambda: server.problem
        await server.start()
        identity = await asyncio.to_thread(checkpoint.identity, weights=True)
        encoder = await asyncio.to_thread(_load, checkpoint, spec, compute, own)
        servicer.attach(encoder, identity)
        _publish(encoder, observer.metrics)
        heap.freeze()
        batching = asyncio.ensure_future(encoder.batcher.run())
        await server.accept()
        try:
            await asyncio.shield(batching)
        except asyncio.CancelledError:
            await server.refuse("shutting down")
            await server.grpc.stop(common.drain_timeout)


def _publish(encoder: Encoder, metrics: Metrics) -> None:
    watch, batcher = metrics.watch, encoder.batcher
    watch("tiles_waiting", "Tiles that calls wait for.", lambda: encoder.tiles_waiting)
    watch("tiles_total", "Tiles that calls asked for.", lambda: encoder.tiles_asked)
    watch("tiles_cached_total", "Those found in the cache.", lambda: encoder.tiles_cached)
    watch("tiles_encoded_total", "Tiles through the tower.", lambda: batcher.tiles_encoded)
    watch("cache_bytes", "Bytes in the feature cache.", lambda: encoder.cache.size_bytes)


def _load(
    checkpoint: Checkpoint, spec: ModelSpec, compute: ComputeOptions, own: EncoderOptions
) -> Encoder:
    vision = spec.vision
    if vision is None:
        raise FatalError(f"{checkpoint.name} is a text-only model, which needs no encoder.")
    flag = "--encoder-device" if own.encoder_device else "--device"
    choice = own.encoder_device or compute.device
    (name,) = place(choice, 1, 0 if choice == "cpu" else count_gpus(), flag)
    device = open_device(name)
    dtype = choose_dtype(own.encoder_dtype or compute.dtype, device)
    log.info("loading the vision tower on %s in %s", device, str(dtype).removeprefix("torch."))
    probes = Probes(device, dtype, hidden=vision.hidden, resize_filter=vision.resize_filter)
    names = ["linear"] if device.type == "cpu" else ["add_norm", "resize", "tile_attention"]
    kernels = select_kernels(["activated_linear", *names], probes)
    try:
        weights = Weights(checkpoint, spec, device, dtype)
        tower = Tower(vision, spec.decoder.hidden, weights, kernels)
        runner = TowerRunner(tower, graphs=not compute.eager_mode)
    except torch.OutOfMemoryError:
        raise out_of_memory(
            "The vision tower", device, "Free that card, or choose another with --encoder-device."
        ) from None
    if device.type == "cuda":
        heap.reserve(min(own.feature_cache_mib + _MESSAGES_MIB, _MOST_RESERVED_MIB) << 20)
    threads = min(8, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads, "decode", initializer=open_device, initargs=(name,))
    separators = tower.separators.float().cpu()
    narrow = separators.half()
    log.info("ready")
    return Encoder(
        vision.tiler,
        (narrow if narrow.isfinite().all() else separators).numpy(),
        Preprocessor(vision, device, kernels),
        Batcher(runner, compute.stall_timeout),
        FeatureCache(own.feature_cache_mib << 20),
        pool,
    )
