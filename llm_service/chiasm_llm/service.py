"""Starts this node's part of an LLM replica, and any encoders that run beside it."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from chiasm import __version__
from chiasm.core.errors import FatalError
from chiasm.models import describe
from chiasm.models.adapters import Adapters, open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.observe.observer import Observer, observing
from chiasm.options import CommonOptions, ComputeOptions, EncoderOptions, LlmOptions, NodeOptions
from chiasm.options.tls import tls_between_services
from chiasm.planning.placement import place_services
from chiasm.runtime.children import Children
from chiasm.transport.rpc import Server
from chiasm_llm.front.encoder_client import EncoderClient
from chiasm_llm.front.replica import ReplicaServer
from chiasm_llm.front.servicer import SERVICE, Servicer
from chiasm_llm.messages import RankConfig
from chiasm_llm.nodes.follower import follow
from chiasm_llm.nodes.protocol import Join

_CHECK_EVERY_S = 0.25


@dataclass(frozen=True)
class Encoders:
    """The encoders to use: running ones at `targets`, or a `count` for this service to start."""

    targets: str | None
    wait: bool
    count: int
    options: EncoderOptions


@dataclass(frozen=True)
class LlmSettings:
    """The command line of `chiasm-llm`."""

    model: str
    listen: str
    monitor: str | None
    encoders: Encoders
    common: CommonOptions
    compute: ComputeOptions
    llm: LlmOptions
    nodes: NodeOptions


async def serve(s: LlmSettings) -> None:
    s.nodes.own_ranks(s.llm.tp)  # to fail before a download
    if s.encoders.count and s.encoders.targets:
        raise FatalError("Give either --encoder, for running encoders, or --encoders to start.")
    async with observing("llm", s.common, s.monitor) as observer:
        checkpoint = await asyncio.to_thread(Checkpoint.open, s.model, s.common.revision)
        adapters = await asyncio.to_thread(open_adapters, s.common.adapters())
        folder, folders = str(checkpoint.folder), {a.name: str(a.files.folder) for a in adapters}
        config = RankConfig(checkpoint.name, folder, s.common, s.compute, s.llm, s.nodes, folders)
        if s.nodes.node_rank == 0:
            await _lead(s, checkpoint, adapters, config, observer)
        else:
            join = await _join_message(s, checkpoint, adapters)
            # Ready before its group is, or a rolling upgrade would never get as far as node 0.
            observer.problem = lambda: None
            await follow(config, join)


async def _join_message(s: LlmSettings, checkpoint: Checkpoint, adapters: Adapters) -> Join:
    """What this node says of itself. It includes a digest of the weights, so it downloads them."""
    identity = await asyncio.to_thread(checkpoint.identity, weights=True)
    identity = await asyncio.to_thread(adapters.identify, identity)
    return Join(__version__, identity, s.llm.tp, s.nodes.nnodes, s.nodes.node_rank)


async def _lead(
    s: LlmSettings,
    checkpoint: Checkpoint,
    adapters: Adapters,
    config: RankConfig,
    observer: Observer,
) -> None:
    spec, tls = describe(checkpoint), tls_between_services(s.common)
    server = Server(SERVICE, s.listen, tls)
    servicer = Servicer(server)
    observer.problem = lambda: server.problem
    await server.start()
    join = await _join_message(s, checkpoint, adapters)
    async with contextlib.AsyncExitStack() as stack:
        targets, wait, jobs = s.encoders.targets, s.encoders.wait, []
        if s.encoders.count and spec.vision:
            children = await stack.enter_async_context(_children(s))
            ranks = s.llm.tp // s.nodes.nnodes
            _, devices = place_services(
                s.compute.device, s.encoders.options.encoder_device, ranks, s.encoders.count
            )
            targets = ",".join(children.add_encoders(checkpoint, s.encoders.options, devices))
            observer.metrics.others, wait, jobs = children.monitors, True, [_supervise(children)]
        encoders = None
        if targets and spec.vision:
            encoders = EncoderClient(
                targets,
                join.identity,
                spec.feature_width,
                tls,
                s.compute.stall_timeout,
                batch_invariant=s.compute.batch_invariant,
            )
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="chiasm-"))
        config = msgspec.structs.replace(config, rendezvous=Path(scratch, "rendezvous").as_uri())
        replica = ReplicaServer(config, spec, adapters, server, servicer, encoders, observer)
        await replica.run(join, jobs, wait_for_encoders=wait)


@contextlib.asynccontextmanager
async def _children(s: LlmSettings) -> AsyncIterator[Children]:
    children = Children(s.common, s.compute)
    try:
        yield children
    finally:
        await asyncio.to_thread(children.stop)


async def _supervise(children: Children) -> None:
    """Restarts a failed encoder while text is still served. Raises if one keeps failing."""
    while True:
        await asyncio.sleep(_CHECK_EVERY_S)
        checking = asyncio.ensure_future(asyncio.to_thread(children.check))
        try:
            await asyncio.shield(checking)
        finally:
            await asyncio.wait([checking])  # else it could restart one during shutdown
