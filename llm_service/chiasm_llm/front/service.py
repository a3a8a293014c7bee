"""Starts an LLM replica, serves with it, and drains it."""

import asyncio
import logging
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from chiasm.checkpoint import Checkpoint, Identity
from chiasm.errors import ChiasmError, Code, FatalError, internal
from chiasm.models import ModelSpec, describe
from chiasm.options import CommonOptions, ComputeOptions, LlmOptions
from chiasm.process import first_to_end, freeze_heap
from chiasm.rpc import Server
from chiasm.tls import Tls
from chiasm_llm.arena import create_arena, map_arena
from chiasm_llm.front.canary import Canary
from chiasm_llm.front.encoder_client import EncoderClient
from chiasm_llm.front.fetcher import Fetcher
from chiasm_llm.front.intake import Intake
from chiasm_llm.front.ranks import Ranks
from chiasm_llm.front.requests import Requests
from chiasm_llm.front.servicer import SERVICE, Servicer
from chiasm_llm.messages import RankConfig, Start

log = logging.getLogger(__name__)

# Time for the last updates to leave before the streams are cut.
_FLUSH_S = 0.5


@dataclass(frozen=True)
class Settings:
    model: str
    listen: str
    encoder_targets: str | None
    wait_for_encoder: bool
    common: CommonOptions
    compute: ComputeOptions
    llm: LlmOptions


async def serve(settings: Settings) -> None:
    checkpoint = Checkpoint.open(settings.model)
    spec = describe(checkpoint)
    server = Server(SERVICE, settings.listen, Tls.between_services(settings.common))
    servicer = Servicer(server)
    await server.start()
    identity = await asyncio.to_thread(checkpoint.identity, weights=True)
    with tempfile.TemporaryDirectory(prefix="chiasm-") as scratch:
        replica = _Replica(settings, checkpoint, spec, identity, server, servicer, Path(scratch))
        await replica.run()


class _Replica:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        identity: Identity,
        server: Server,
        servicer: Servicer,
        scratch: Path,
    ) -> None:
        self._settings = settings
        self._spec = spec
        self._identity = identity
        self._server = server
        self._servicer = servicer
        self._encoders = None
        if settings.encoder_targets and spec.vision:
            tls = Tls.between_services(settings.common)
            self._encoders = EncoderClient(
                settings.encoder_targets, identity, spec.decoder.hidden, tls
            )
        arena_fd = create_arena(spec, settings.llm.feature_buffer_mib << 20)
        self._ranks = Ranks(
            RankConfig(
                model=checkpoint.name,
                folder=str(checkpoint.folder),
                rank=0,
                rendezvous=(scratch / "rendezvous").as_uri(),
                link_fd=-1,
                arena_fd=arena_fd,
                common=settings.common,
                compute=settings.compute,
                llm=settings.llm,
            )
        )
        fetcher = Fetcher(map_arena(spec, arena_fd), self._encoders)
        self._requests = Requests(self._ranks.send, fetcher, settings.common, settings.llm)
        self._ranks.on_report = self._requests.on_report

    async def run(self) -> None:
        await self._ranks.start()
        jobs = [self._ranks.run(), self._come_up()]
        if self._encoders:
            jobs.append(self._encoders.replicas.run())
        working = asyncio.ensure_future(first_to_end(*jobs))
        ending = ChiasmError(Code.BACKEND_UNAVAILABLE, "The LLM service is shutting down.")
        try:
            await asyncio.shield(working)
        except asyncio.CancelledError:
            await self._drain(working)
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
            self._ranks.kill()
            await asyncio.gather(self._server.grpc.stop(_FLUSH_S), self._ranks.wait())

    async def _come_up(self) -> None:
        if self._settings.wait_for_encoder and self._encoders:
            await self._encoders.replicas.all_up()
        self._ranks.send(Start())
        ready = await self._ranks.ready
        intake = Intake(self._spec, ready)
        canary = Canary(self._requests, intake)
        await canary.calibrate()
        self._servicer.attach(self._requests, intake, self._identity)
        freeze_heap()
        await self._server.accept()
        short = ready.max_model_len < (self._settings.llm.session_len or 0)
        log.log(
            logging.WARNING if short else logging.INFO,
            "ready: a prompt and its answer may have %d tokens%s. %s",
            ready.max_model_len,
            ", fewer than --session-len asks for" if short else "",
            ready.reason,
        )
        await canary.run(self._settings.llm.canary_interval)

    async def _drain(self, working: "asyncio.Future[None]") -> None:
        serving = self._server.refusal() is None
        await self._server.refuse("shutting down")
        deadline = time.monotonic() + self._settings.common.drain_timeout
        while (
            serving and len(self._requests) and not working.done() and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.05)
