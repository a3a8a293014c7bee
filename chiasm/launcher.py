"""Runs the three services on this machine."""

import dataclasses
import shutil
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, Self

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc

from chiasm.checkpoint import FOLDER_VARIABLE, Checkpoint
from chiasm.errors import FatalError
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
from chiasm.ports import listen
from chiasm.process import spawn
from chiasm.supervisor import Probes, Supervised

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
        self.encoders: list[str] = []
        self._settings = settings
        self._services: list[Supervised] = []

    def __enter__(self) -> Self:
        # Not a TemporaryDirectory, which any forked child of a user's script deletes as it exits.
        self._sockets = tempfile.mkdtemp(prefix="chiasm-")
        self._gateway = self._gateway_options()
        self.url = self._gateway.url
        socket = self.url.removeprefix("unix:") if self.url.startswith("unix:") else None
        self._http = httpx.Client(
            base_url="http://localhost" if socket else self.url,
            # Its certificate need not name the address that this machine reaches it by.
            transport=httpx.HTTPTransport(uds=socket, verify=False),
            trust_env=False,
        )
        try:
            self._start()
            while not self._responds("/health", 2):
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
            shutil.rmtree(self._sockets, ignore_errors=True)

    def _gateway_options(self) -> GatewayOptions:
        return self._settings.gateway

    def _start(self) -> None:
        s, gateway = self._settings, self._gateway
        listen(gateway.host, gateway.port).close()
        gateway.read_api_keys()  # to fail before a download
        checkpoint = Checkpoint.open(s.model)
        spec = describe(checkpoint)
        gpus = 0 if s.compute.device == "cpu" and not s.encoder.encoder_device else count_gpus()
        ranks = place(s.compute.device, s.llm.tp, gpus)
        count = s.launcher.encoders if spec.vision else 0
        devices = place_encoders(s.encoder.encoder_device, count, ranks, gpus)
        checkpoint.fetch_weights()

        # Keys stay out of the arguments, which every user of the machine can read.
        env = {FOLDER_VARIABLE: str(checkpoint.folder), "CHIASM_API_KEYS": gateway.api_keys or ""}

        def add(name: str, module: str, arguments: list[str], address: str | None) -> None:
            arguments = [*to_arguments(s.common), *arguments, "--", s.model]
            start = partial(spawn, module, arguments, env=env)
            if address:
                live, ready = (partial(_is_serving, address, part) for part in ("liveness", ""))
            else:
                live, ready = (partial(self._responds, path) for path in ("/livez", "/readyz"))
            probes = Probes(live, ready, s.compute.stall_timeout)
            self._services.append(Supervised(name, start, probes))

        llm = f"unix:{self._sockets}/llm"
        self.encoders = encoders = [f"unix:{self._sockets}/encoder-{n}" for n in range(count)]
        arguments = [*to_arguments(dataclasses.replace(gateway, api_keys=None)), f"--llm={llm}"]
        add("gateway", "chiasm_gateway", arguments, None)

        compute = dataclasses.replace(
            s.compute, device="cpu" if "cpu" in ranks else ",".join(ranks)
        )
        arguments = [*to_arguments(compute, s.llm), f"--listen={llm}"]
        if encoders:
            arguments.append(f"--encoder={','.join(encoders)}")
        if set(devices) & set(ranks) - {"cpu"}:
            arguments.append("--wait-for-encoder")
        add("LLM service", "chiasm_llm", arguments, llm)

        for number, (address, device) in enumerate(zip(encoders, devices, strict=True)):
            encoder = dataclasses.replace(s.encoder, encoder_device=device)
            arguments = [*to_arguments(s.compute, encoder), f"--listen={address}"]
            name = "encoder" if count == 1 else f"encoder {number}"
            add(name, "chiasm_encoder", arguments, address)

    def _responds(self, path: str, timeout_s: float) -> bool:
        try:
            return self._http.get(path, timeout=timeout_s).is_success
        except httpx.TransportError:
            return False


class PrivateDeployment(Deployment):
    """For one client in this process. It opens no port, and a thread restarts what fails."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._failure: FatalError | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    def __enter__(self) -> Self:
        super().__enter__()
        self._thread.start()
        return self

    def check_alive(self) -> None:
        """Raises once the services will not answer again."""
        if self._stopping.is_set():
            raise FatalError("The services have been closed.")
        if self._failure:
            raise FatalError(str(self._failure))

    def stop(self) -> None:
        self._stopping.set()
        # The garbage collector may call this on any thread.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        super().stop()

    def _gateway_options(self) -> GatewayOptions:
        host = f"unix:{self._sockets}/gateway"
        return dataclasses.replace(self._settings.gateway, host=host)

    def _supervise(self) -> None:
        try:
            while not self._stopping.wait(_POLL_S):
                self.check()
        except FatalError as error:
            self._failure = error


def _is_serving(address: str, service: str, timeout_s: float) -> bool:
    with grpc.insecure_channel(address) as channel:
        health: Any = health_pb2_grpc.HealthStub(channel)
        try:
            reply = health.Check(health_pb2.HealthCheckRequest(service=service), timeout_s)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
