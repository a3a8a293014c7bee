"""Starts a gateway, serves with it, and drains it."""

import asyncio
import io
import logging
import time
from ipaddress import ip_address

import PIL.Image

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.core.media import Workers
from chiasm.models.adapters import open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.observe.observer import Observer, observing
from chiasm.options import CommonOptions, GatewayOptions
from chiasm.options.gateway import listed
from chiasm.options.tls import tls_between_services, tls_for_clients
from chiasm.runtime import heap
from chiasm.runtime.process import first_to_end
from chiasm.transport.addresses import address, listen
from chiasm.transport.http import HttpServer
from chiasm.transport.rpc import Server
from chiasm.transport.tls import Tls
from chiasm_gateway.api.auth import ApiKeys
from chiasm_gateway.api.grpc import SERVICE, KeyCheck, Servicer
from chiasm_gateway.api.handling import Gateway
from chiasm_gateway.api.http.app import create_app
from chiasm_gateway.api.http.guards import guarded
from chiasm_gateway.api.records import Records, publish_backends
from chiasm_gateway.backend.health import Health
from chiasm_gateway.backend.llm_client import LlmClient
from chiasm_gateway.generation.answers import Answers
from chiasm_gateway.generation.model import ServedModel
from chiasm_gateway.generation.preparer import Preparer
from chiasm_gateway.generation.request import Decoding, Request, Tenant
from chiasm_gateway.generation.text_layers import TextLayers
from chiasm_gateway.media.parts import MediaPart
from chiasm_gateway.media.sizing import SizeSetting
from chiasm_gateway.media.sources import SourcePolicy
from chiasm_gateway.memory import Memory
from chiasm_gateway.prompting.conversation import Conversation, Message

log = logging.getLogger(__name__)

_FLUSH_S = 1.0
# For reading a document's page sizes, or counting a video's frames.
_PLANNING_CPU_S = 10
_HEALTH_EVERY_S = 0.25


async def serve(
    model: str, llm_targets: str, monitor: str | None, common: CommonOptions, own: GatewayOptions
) -> None:
    async with observing("gateway", common, monitor) as observer:
        level = logging.INFO if own.access_log else logging.DEBUG
        observer.levels = level, (logging.WARNING if own.access_log else level)
        with Workers(cpu_s=_PLANNING_CPU_S) as workers:
            await _serve(model, llm_targets, common, own, observer, workers)


async def _serve(
    model: str,
    llm_targets: str,
    common: CommonOptions,
    own: GatewayOptions,
    observer: Observer,
    workers: Workers,
) -> None:
    keys = ApiKeys(own.read_api_keys(), share_cache=own.share_cache_between_tenants)
    tls, sources = tls_for_clients(own), SourcePolicy(own)
    records = Records(observer, keys.tenant_names)
    socket, rpc = listen(own.host, own.port), _grpc_server(own, KeyCheck(keys, records), tls)
    checkpoint = await asyncio.to_thread(Checkpoint.open, model, common.revision)
    adapters = await asyncio.to_thread(open_adapters, common.adapters())
    identity = adapters.identify(checkpoint.identity(weights=False))
    llm = LlmClient(llm_targets, identity, tls_between_services(common))
    served, memory = ServedModel(checkpoint, own, adapters), Memory(own.request_memory_mib << 20)
    preparer = Preparer(served, llm, sources, memory, workers)
    answers = Answers(llm, served.tokenizer, TextLayers(served.encoder, workers, memory))
    gateway = Gateway(served, llm, memory, preparer, answers, records, common.request_timeout)
    health = Health(llm)
    publish_backends(observer.metrics, health, llm, served.names[0])
    guard = guarded(create_app(gateway, health), keys, listed(own.allow_origins), records)
    http = HttpServer(guard, own.tls_cert, own.tls_key)
    observer.problem = lambda: health.own_problem() if http.started else "still starting"
    if rpc:
        Servicer(rpc, gateway, keys, identity)
        await rpc.start()
        if not keys and not ip_address(socket.getsockname()[0]).is_loopback:
            log.warning("anyone who can reach %s can use this server: set --api-keys", own.host)

    async def come_up() -> None:
        await health.test(lambda: _self_test(gateway))
        heap.freeze()
        log.info("ready at %s%s", own.url, f", and gRPC on port {rpc.port}" if rpc else "")
        while True:
            if rpc:
                await (rpc.refuse(problem) if (problem := health.problem()) else rpc.accept())
            await asyncio.sleep(_HEALTH_EVERY_S)

    async def serve_until_drained() -> None:
        await http.serve([socket])
        if rpc:
            await rpc.grpc.wait_for_termination()

    working = asyncio.ensure_future(
        first_to_end(serve_until_drained(), llm.replicas.run(), come_up())
    )
    try:
        await asyncio.shield(working)
    except asyncio.CancelledError:
        health.draining = http.should_exit = True
        stopping = rpc and asyncio.ensure_future(rpc.grpc.stop(common.drain_timeout + _FLUSH_S))
        await asyncio.wait([working], timeout=common.drain_timeout)
        llm.close(ChiasmError(Code.BACKEND_UNAVAILABLE, "The gateway shut down (--drain-timeout)."))
        await asyncio.wait([working, stopping or working], timeout=_FLUSH_S)


async def _self_test(gateway: Gateway) -> None:
    """Sends one small request through every service."""

    async def ask(*parts: str | MediaPart) -> None:
        request = Request(Conversation([Message("user", parts)]), Decoding(max_tokens=1))
        deadline = time.monotonic() + gateway.timeout_s
        with gateway.memory.account() as account:
            job = await gateway.preparer.prepare(lambda: request, 0, Tenant(), account)
            async for _ in gateway.answers.stream(job, deadline, account):
                pass

    if gateway.model.spec.vision and gateway.model.file_limits.images:
        file = io.BytesIO()
        PIL.Image.linear_gradient("L").save(file, "JPEG")
        smallest = SizeSetting("", {"max_tiles": 1, "min_pixels": 1, "max_pixels": 256 * 256})
        try:
            return await ask(MediaPart(file.getvalue(), [smallest]), "Hi")
        except ChiasmError as error:
            # A context too short for any image can still serve text.
            if error.code != Code.CONTEXT_LENGTH_EXCEEDED:
                raise
    return await ask("Hi")


def _grpc_server(own: GatewayOptions, check: KeyCheck, tls: Tls | None) -> Server | None:
    if own.host.startswith("unix:"):
        return None
    port = own.port + 1 if own.grpc_port is None else own.grpc_port
    if port > 65535:
        raise FatalError(f"There is no port {port} for gRPC. Choose a --grpc-port.")
    checks = [check] if check.keys else []
    where = address(own.host or "0.0.0.0", port)
    return Server(SERVICE, where, tls, interceptors=checks, option="--grpc-port")
