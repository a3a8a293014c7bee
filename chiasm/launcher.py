"""Runs the three services on this machine."""

import dataclasses
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, Self

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc

from chiasm.checkpoint import Checkpoint
from chiasm.models import describe
from chiasm.options import (
    CommonOptions,
    ComputeOptions,
    EncoderOptions,
    GatewayOptions,
    LauncherOptions,
    LlmOptions,
    to_arguments,
)
from chiasm.placement import count_gpus, place, place_encoders
from chiasm.ports import http_url, listen
from chiasm.supervisor import Supervised

_POLL_S = 0.1
_EXIT_S = 3.0


@dataclass(frozen=True)
class Settings:
    model: str
    common: CommonOptions
    compute: ComputeOptions
    encoder: EncoderOptions
    llm: LlmOptions
    gateway: GatewayOptions
    launcher: LauncherOptions


class Deployment:
    """A context manager: entering waits until requests can be answered, leaving stops everything.

    The inner services talk over Unix sockets in a private folder, and open no port.
    """

    def __init__(self, settings: Settings) -> None:
        self.url = http_url(settings.gateway.host, settings.gateway.port)
        self._settings = settings
        self._services: list[Supervised] = []

    def __enter__(self) -> Self:
        self._sockets = tempfile.TemporaryDirectory(prefix="chiasm-")
        self._http = httpx.Client(base_url=self.url, timeout=2, trust_env=False, verify=False)
        try:
            self._start()
            while not self._responds("/health"):
                self.check(restart=False)
                time.sleep(_POLL_S)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop()

    def check(self, *, restart: bool = True) -> None:
        for service in self._services:
            service.check(restart=restart)

    def drain(self) -> None:
        """Lets running requests finish. The gateway goes first, since they need the others."""
        gateway = self._services[0]
        gateway.terminate()
        gateway.wait_or_kill(time.monotonic() + self._settings.common.drain_timeout + _EXIT_S)

    def stop(self) -> None:
        try:
            # Without the gateway, the others have nothing to wait for.
            for service in self._services[:1]:
                service.wait_or_kill(0)
            for service in self._services:
                service.terminate()
            deadline = time.monotonic() + _EXIT_S
            for service in self._services:
                service.wait_or_kill(deadline)
        finally:
            self._http.close()
            self._sockets.cleanup()

    def _start(self) -> None:
        s = self._settings
        listen(s.gateway.host, s.gateway.port).close()
        checkpoint = Checkpoint.open(s.model)
        spec = describe(checkpoint)
        gpus = 0 if s.compute.device == "cpu" and not s.encoder.encoder_device else count_gpus()
        ranks = place(s.compute.device, s.llm.tp, gpus)
        count = s.launcher.encoders if spec.vision else 0
        devices = place_encoders(s.encoder.encoder_device, count, ranks, gpus)
        checkpoint.fetch_weights()

        shared = [str(checkpoint.folder), *to_arguments(s.common)]
        llm = f"unix:{self._sockets.name}/llm"
        encoders = [f"unix:{self._sockets.name}/encoder-{n}" for n in range(count)]
        gateway = dataclasses.replace(s.gateway, model_name=s.gateway.model_name or s.model)
        arguments = [*shared, *to_arguments(gateway), f"--llm={llm}"]
        self._add("gateway", "chiasm_gateway", arguments, partial(self._responds, "/readyz"))

        compute = dataclasses.replace(
            s.compute, device="cpu" if "cpu" in ranks else ",".join(ranks)
        )
        arguments = [*shared, *to_arguments(compute, s.llm), f"--listen={llm}"]
        if encoders:
            arguments.append(f"--encoder={','.join(encoders)}")
        if set(devices) & set(ranks) - {"cpu"}:
            arguments.append("--wait-for-encoder")
        self._add("LLM service", "chiasm_llm", arguments, partial(_is_serving, llm))

        for number, (address, device) in enumerate(zip(encoders, devices, strict=True)):
            encoder = dataclasses.replace(s.encoder, encoder_device=device)
            arguments = [*shared, *to_arguments(s.compute, encoder), f"--listen={address}"]
            name = "encoder" if count == 1 else f"encoder {number}"
            self._add(name, "chiasm_encoder", arguments, partial(_is_serving, address))

    def _add(self, name: str, module: str, arguments: list[str], is_ready: partial[bool]) -> None:
        self._services.append(Supervised(name, module, arguments, is_ready))

    def _responds(self, path: str) -> bool:
        try:
            return self._http.get(path).is_success
        except httpx.TransportError:
            return False


def _is_serving(address: str) -> bool:
    with grpc.insecure_channel(address) as channel:
        health: Any = health_pb2_grpc.HealthStub(channel)
        try:
            reply = health.Check(health_pb2.HealthCheckRequest(), 1)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
