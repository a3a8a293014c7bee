"""Starts a gateway, serves with it, and drains it."""

import asyncio
import logging
from ipaddress import ip_address

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.models import describe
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
from chiasm_gateway.chat import Chat
from chiasm_gateway.health import Health
from chiasm_gateway.jobs import Jobs
from chiasm_gateway.keys import ApiKeys
from chiasm_gateway.llm_client import LlmClient
from chiasm_gateway.media import Media
from chiasm_gateway.records import Records, publish_backends
from chiasm_gateway.rest.app import create_app
from chiasm_gateway.rest.guards import guarded
from chiasm_gateway.servicer import SERVICE, KeyCheck, Servicer

log = logging.getLogger(__name__)

_FLUSH_S = 1.0
_HEALTH_EVERY_S = 0.25


async def serve(
    model: str, llm_targets: str, monitor: str | None, common: CommonOptions, own: GatewayOptions
) -> None:
    async with observing("gateway", common, monitor) as observer:
        level = logging.INFO if own.access_log else logging.DEBUG
        observer.levels = level, (logging.WARNING if own.access_log else level)
        await _serve(model, llm_targets, common, own, observer)


async def _serve(
    model: str, llm_targets: str, common: CommonOptions, own: GatewayOptions, observer: Observer
) -> None:
    keys, tls, media = ApiKeys(own.read_api_keys()), tls_for_clients(own), Media(own)
    records = Records(observer)
    socket, rpc = listen(own.host, own.port), _grpc_server(own, KeyCheck(keys, records), tls)
    checkpoint = await asyncio.to_thread(Checkpoint.open, model, common.revision)
    identity = checkpoint.identity(weights=False)
    llm = LlmClient(llm_targets, identity, tls_between_services(common))
    chat = Chat(checkpoint, describe(checkpoint), llm, own.chat_template)
    jobs, health = Jobs(checkpoint, chat, media, own.model_name or model), Health(chat)
    publish_backends(observer.metrics, health, llm, jobs.model_name)
    app = create_app(jobs, health, records, common.request_timeout)
    guard = guarded(app, keys, listed(own.allow_origins), records)
    http = HttpServer(guard, own.tls_cert, own.tls_key)
    observer.problem = lambda: health.own_problem() if http.started else "still starting"
    if rpc:
        Servicer(rpc, jobs, records, identity, common.request_timeout)
        await rpc.start()
        if not keys and not ip_address(socket.getsockname()[0]).is_loopback:
            log.warning("anyone who can reach %s can use this server: set --api-keys", own.host)

    async def come_up() -> None:
        await health.test(common.request_timeout)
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


def _grpc_server(own: GatewayOptions, check: KeyCheck, tls: Tls | None) -> Server | None:
    if own.host.startswith("unix:"):
        return None
    port = own.port + 1 if own.grpc_port is None else own.grpc_port
    if port > 65535:
        raise FatalError(f"There is no port {port} for gRPC. Choose a --grpc-port.")
    checks = [check] if check.keys else []
    where = address(own.host or "0.0.0.0", port)
    return Server(SERVICE, where, tls, interceptors=checks, option="--grpc-port")
