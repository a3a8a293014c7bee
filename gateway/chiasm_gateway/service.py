"""Starts a gateway, serves with it, and drains it."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from ipaddress import ip_address

import uvicorn

from chiasm.checkpoint import Checkpoint
from chiasm.errors import ChiasmError, Code, FatalError
from chiasm.models import describe
from chiasm.options import CommonOptions, GatewayOptions
from chiasm.options.gateway import listed
from chiasm.ports import address, listen
from chiasm.process import first_to_end, freeze_heap
from chiasm.rpc import Server
from chiasm.tls import Tls
from chiasm_gateway.chat import Chat
from chiasm_gateway.health import Health
from chiasm_gateway.jobs import Jobs
from chiasm_gateway.keys import ApiKeys
from chiasm_gateway.llm_client import LlmClient
from chiasm_gateway.media import Media
from chiasm_gateway.rest.app import create_app
from chiasm_gateway.rest.guards import BoundedHeads, guarded
from chiasm_gateway.servicer import SERVICE, KeyCheck, Servicer

log = logging.getLogger(__name__)

# Longer than a proxy's, or it would reuse a connection just as we close it.
_KEEP_ALIVE_S = 620
_FLUSH_S = 1.0
_HEALTH_EVERY_S = 0.25


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_service` owns them


async def serve(model: str, llm_targets: str, common: CommonOptions, own: GatewayOptions) -> None:
    keys, tls, media = ApiKeys(own.read_api_keys()), Tls.for_clients(own), Media(own)
    socket, rpc = listen(own.host, own.port), _grpc_server(own, keys, tls)
    checkpoint = Checkpoint.open(model)
    identity = checkpoint.identity(weights=False)
    llm = LlmClient(llm_targets, identity, Tls.between_services(common))
    chat = Chat(checkpoint, describe(checkpoint), llm, own.chat_template)
    jobs, health = Jobs(checkpoint, chat, media, own.model_name or model), Health(chat)
    app = create_app(jobs, health, common.request_timeout)
    http = _HttpServer(
        uvicorn.Config(
            guarded(app, keys, listed(own.allow_origins)),
            http=BoundedHeads,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            ssl_certfile=own.tls_cert,
            ssl_keyfile=own.tls_key,
        )
    )
    if rpc:
        Servicer(rpc, jobs, identity, common.request_timeout)
        await rpc.start()
        if not keys and not ip_address(socket.getsockname()[0]).is_loopback:
            log.warning("anyone who can reach %s can use this server: set --api-keys", own.host)

    async def come_up() -> None:
        await health.test(common.request_timeout)
        freeze_heap()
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


def _grpc_server(own: GatewayOptions, keys: ApiKeys, tls: Tls | None) -> Server | None:
    if own.host.startswith("unix:"):
        return None
    port = own.port + 1 if own.grpc_port is None else own.grpc_port
    if port > 65535:
        raise FatalError(f"There is no port {port} for gRPC. Choose a --grpc-port.")
    checks = [KeyCheck(keys)] if keys else []
    where = address(own.host or "0.0.0.0", port)
    return Server(SERVICE, where, tls, interceptors=checks, option="--grpc-port")
