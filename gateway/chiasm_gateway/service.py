"""Starts a gateway, serves with it, and drains it."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

import uvicorn

from chiasm.checkpoint import Checkpoint
from chiasm.errors import ChiasmError, Code
from chiasm.models import describe
from chiasm.options import CommonOptions, GatewayOptions
from chiasm.ports import http_url, listen
from chiasm.process import first_to_end, freeze_heap
from chiasm_gateway.chat import Chat
from chiasm_gateway.health import Health
from chiasm_gateway.llm_client import LlmClient
from chiasm_gateway.rest.app import create_app

log = logging.getLogger(__name__)

# Longer than a proxy's, or it would reuse a connection just as we close it.
_KEEP_ALIVE_S = 620
_FLUSH_S = 1.0


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_service` owns them


async def serve(model: str, llm_targets: str, common: CommonOptions, own: GatewayOptions) -> None:
    socket = listen(own.host, own.port)
    checkpoint = Checkpoint.open(model)
    llm = LlmClient(llm_targets, checkpoint.identity(weights=False))
    chat = Chat(checkpoint, describe(checkpoint), llm, own.chat_template)
    health = Health(chat)
    app = create_app(chat, health, own.model_name or model, common.request_timeout)
    http = _HttpServer(
        uvicorn.Config(
            app,
            http="httptools",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
    )

    async def come_up() -> None:
        await health.test(common.request_timeout)
        freeze_heap()
        log.info("ready at %s", http_url(own.host, own.port))
        await asyncio.Future()

    working = asyncio.ensure_future(
        first_to_end(http.serve([socket]), llm.replicas.run(), come_up())
    )
    try:
        await asyncio.shield(working)
    except asyncio.CancelledError:
        health.draining = http.should_exit = True
        await asyncio.wait([working], timeout=common.drain_timeout)
        llm.close(ChiasmError(Code.BACKEND_UNAVAILABLE, "The gateway shut down (--drain-timeout)."))
        await asyncio.wait([working], timeout=_FLUSH_S)
