"""Brings an LLM replica up, serves with it, and drains it."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Sequence

import msgspec

from chiasm.core.errors import ChiasmError, Code, FatalError, internal
from chiasm.models import ModelSpec
from chiasm.models.adapters import Adapters
from chiasm.models.checkpoint import Identity
from chiasm.observe.observer import Observer
from chiasm.runtime import heap
from chiasm.runtime.process import first_to_end
from chiasm.transport.rpc import Server
from chiasm_llm.arena import create_arena, map_arena
from chiasm_llm.front.canary import Canary
from chiasm_llm.front.encoder_client import EncoderClient
from chiasm_llm.front.fetcher import Fetcher
from chiasm_llm.front.intake import Intake
from chiasm_llm.front.metrics import publish
from chiasm_llm.front.requests import Requests
from chiasm_llm.front.servicer import Servicer
from chiasm_llm.messages import RankConfig, Ready, Start
from chiasm_llm.nodes.leader import Leader
from chiasm_llm.nodes.protocol import Join

log = logging.getLogger(__name__)

# Time for the last updates to leave before the streams are cut.
_FLUSH_S = 0.5


class ReplicaServer:
    """One replica's front: it owns the ranks, the open requests and the gRPC server."""

    def __init__(
        self,
        config: RankConfig,
        spec: ModelSpec,
        adapters: Adapters,
        server: Server,
        servicer: Servicer,
        encoders: EncoderClient | None,
        observer: Observer,
    ) -> None:
        self._config = config
        self._spec = spec
        self._adapters = adapters
        self._server = server
        self._servicer = servicer
        self._encoders = encoders
        self._has_served = False
        arena_fd = create_arena(spec, config.llm.feature_buffer_mib)
        self._ranks = Leader(msgspec.structs.replace(config, arena_fd=arena_fd))
        fetcher = Fetcher(map_arena(spec, arena_fd), encoders)
        send = self._ranks.local.send
        self._requests = Requests(send, fetcher, observer, config.common, config.llm)
        self._ranks.on_report = self._requests.on_report
        self._fallbacks: dict[str, str] = {}
        publish(self._requests, self._fallbacks, observer.metrics)
        if encoders:
            observer.metrics.watch_replicas("encoders", encoders.replicas)

    async def run(
        self,
        join: Join,
        side_jobs: Sequence[Coroutine[None, None, None]],
        *,
        wait_for_encoders: bool,
    ) -> None:
        """The `side_jobs` run until the replica has drained, and end it by raising."""
        jobs = [self._serve(join, wait_for_encoders), self._drain_when_a_node_stops(), *side_jobs]
        if self._encoders:
            jobs.append(self._encoders.replicas.run())
        working = asyncio.ensure_future(first_to_end(*jobs))
        ending = ChiasmError(Code.BACKEND_UNAVAILABLE, "The LLM service is shutting down.")
        try:
            await asyncio.shield(working)
        except asyncio.CancelledError:
            await first_to_end(self._drain(), asyncio.wait([working]))
        except FatalError as error:
            ending = ChiasmError(Code.BACKEND_UNAVAILABLE, f"The LLM service failed: {error}")
            raise
        except Exception as error:
            ending = internal(error)
            raise
        finally:
            await self._server.refuse(ending.message)
            self._requests.fail_all(ending)
            working.cancel()
            await asyncio.gather(self._server.grpc.stop(_FLUSH_S), self._ranks.end(ending.message))

    async def _serve(self, join: Join, wait_for_encoders: bool) -> None:
        await self._ranks.start(join)
        await first_to_end(self._ranks.run(), self._start_serving(join.identity, wait_for_encoders))

    async def _start_serving(self, identity: Identity, wait_for_encoders: bool) -> None:
        if wait_for_encoders and self._encoders:
            await self._encoders.replicas.all_up()
        self._ranks.local.send(Start())
        ready = await self._ranks.ready
        intake = Intake(self._spec, ready, self._adapters)
        canary = Canary(self._requests, intake)
        await canary.calibrate()
        self._servicer.attach(self._requests, intake, identity)
        heap.freeze()
        self._has_served = True
        await self._server.accept()
        self._fallbacks.update(ready.fallbacks)
        self._log_ready(ready)
        await canary.run(self._config.compute.canary_interval)

    def _log_ready(self, ready: Ready) -> None:
        short = ready.max_model_len < (self._config.llm.session_len or 0)
        slow = ", ".join(ready.fallbacks)
        log.log(
            logging.WARNING if short or slow else logging.INFO,
            "ready: a prompt and its answer may have %d tokens%s. %s%s",
            ready.max_model_len,
            ", fewer than --session-len asks for" if short else "",
            ready.reason,
            slow and f" SLOW: reference ops stand in for {slow} (--require-kernels refuses that).",
        )

    async def _drain_when_a_node_stops(self) -> None:
        node = await self._ranks.leaving
        log.warning("%s is shutting down, so this replica drains", node)
        await self._drain()
        raise FatalError(f"{node} has shut down.")

    async def _drain(self) -> None:
        await self._server.refuse("shutting down")
        deadline = time.monotonic() + self._config.common.drain_timeout
        while self._has_served and len(self._requests) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
