"""Runs the three services on this machine."""

import dataclasses
import json
import logging
import threading
import time
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from chiasm.core.errors import FatalError
from chiasm.models import describe
from chiasm.models.adapters import open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.overrides import link_files, overridden
from chiasm.observe import MONITORS_VARIABLE
from chiasm.options import (
    CommonOptions,
    ComputeOptions,
    EncoderOptions,
    GatewayOptions,
    LauncherOptions,
    LlmOptions,
    NodeOptions,
    to_arguments,
)
from chiasm.options.serve import ServeOptions
from chiasm.planning.placement import place_services
from chiasm.runtime.base_model import open_base
from chiasm.runtime.children import EXIT_S, Children
from chiasm.runtime.gpu_claim import claims_environment
from chiasm.runtime.status import Status
from chiasm.runtime.supervisor import Supervised
from chiasm.transport.addresses import listen
from chiasm.transport.probe import responds

log = logging.getLogger(__name__)

_POLL_S = 0.1
_PARTS = {"encoder": "vision tower", "llm": "language model", "gateway": "tokenizer"}


@dataclass(frozen=True)
class DeploymentSettings:
    """A model, and the options of every service that will run it."""

    model: str
    common: CommonOptions
    compute: ComputeOptions
    encoder: EncoderOptions
    llm: LlmOptions
    gateway: GatewayOptions
    launcher: LauncherOptions
    nodes: NodeOptions = field(default_factory=NodeOptions)
    serve: ServeOptions = field(default_factory=ServeOptions)

    @property
    def batch_size(self) -> int:
        """The most requests that run at once, on all replicas together."""
        return self.llm.max_batch_size * self.serve.data_parallel_size


class Deployment:
    """The gateway, the LLM replicas and the encoders, as child processes.

    As a context manager, it waits until requests can be answered, and stops everything on leaving.
    The inner services open no port. A node other than 0 runs only its share of the ranks.
    """

    def __init__(self, settings: DeploymentSettings) -> None:
        self.encoders: list[str] = []
        self._settings = settings
        # The service that requests enter by, and that therefore stops first.
        self._entrance: Supervised | None = None

    def __enter__(self) -> Self:
        self._children = Children(self._settings.common, self._settings.compute)
        self._gateway = self._gateway_options()
        self.url = self._gateway.url
        try:
            self._start()
            with Status("Starting") as status:
                while stage := self._stage():
                    status.text = stage
                    self.check(restart=False)
                    time.sleep(_POLL_S)
        except BaseException:
            self.stop()
            raise
        log.info("all services are up")
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop()

    def check(self, *, restart: bool = True) -> None:
        self._children.check(restart=restart)

    def drain(self) -> None:
        """Lets running requests finish, with the services that they need still there."""
        assert self._entrance is not None
        self._entrance.terminate()
        self._entrance.wait_or_kill(time.monotonic() + self._settings.common.drain_timeout + EXIT_S)

    def stop(self) -> None:
        try:
            if self._entrance:  # with its requests gone, the other services have nothing to drain
                self._entrance.wait_or_kill(0)
        finally:
            self._children.stop()

    def _gateway_options(self) -> GatewayOptions:
        return self._settings.gateway

    def _stage(self) -> str | None:
        """What start-up is waiting for."""
        monitors = self._children.monitors
        waiting = [name for name, url in monitors.items() if not responds(url, "/readyz", 2)]
        if parts := dict.fromkeys(_PARTS[name.partition("-")[0]] for name in waiting):
            return f"Loading {', '.join(parts)}"
        if "gateway" in monitors and not responds(self.url, "/health", 2):
            return "Warming up"
        return None

    def _start(self) -> None:
        s, children = self._settings, self._children
        tp, replicas = len(s.nodes.own_ranks(s.llm.tp)), s.serve.data_parallel_size
        if replicas > 1 and s.nodes.nnodes > 1:
            raise FatalError("--data-parallel-size is for one host, and cannot go with --nnodes.")
        if leads := s.nodes.node_rank == 0:  # to fail before a download
            listen(self._gateway.host, self._gateway.port).close()
            self._gateway.read_api_keys()
        published, children.common, self._gateway = open_base(s.model, s.common, self._gateway)
        open_adapters(children.common.adapters())  # to fail before the weights' download
        checkpoint = overridden(published, s.serve.overrides(), children.folder / "model")
        count = s.launcher.encoders if describe(checkpoint).vision and leads else 0
        ranks, devices = place_services(
            s.compute.device, s.encoder.encoder_device, tp * replicas, count
        )
        published.fetch_weights()
        link_files(published, checkpoint)

        self.encoders = children.add_encoders(checkpoint, s.encoder, devices)
        names = ["llm"] if replicas == 1 else [f"llm-{number}" for number in range(replicas)]
        for number, name in enumerate(names):
            self._start_llm(name, checkpoint, ranks[number * tp : (number + 1) * tp], devices)
        if leads:
            self._start_gateway(checkpoint, [children.address(name) for name in names])

    def _start_llm(
        self, name: str, checkpoint: Checkpoint, ranks: list[str], encoder_devices: list[str]
    ) -> None:
        s, children = self._settings, self._children
        compute = dataclasses.replace(
            s.compute, device="cpu" if "cpu" in ranks else ",".join(ranks)
        )
        arguments = [*to_arguments(compute, s.llm, s.nodes), f"--listen={children.address(name)}"]
        if self.encoders:
            arguments.append(f"--encoder={','.join(self.encoders)}")
        if shared := set(encoder_devices) & set(ranks) - {"cpu"}:
            arguments.append("--wait-for-encoder")
        title = name.replace("llm", "LLM service").replace("-", " ")
        env = claims_environment(children.folder, shared)
        self._entrance = children.add(name, title, checkpoint, arguments, env)

    def _start_gateway(self, checkpoint: Checkpoint, llms: list[str]) -> None:
        # Keys stay out of the arguments, which every user of the machine can read.
        env = {
            "CHIASM_API_KEYS": self._gateway.api_keys or "",
            MONITORS_VARIABLE: json.dumps(self._children.monitors),
        }
        arguments = to_arguments(dataclasses.replace(self._gateway, api_keys=None))
        arguments.append(f"--llm={','.join(llms)}")
        self._entrance = self._children.add("gateway", "gateway", checkpoint, arguments, env)


class PrivateDeployment(Deployment):
    """A deployment for a client in this process. It opens no port, and restarts what fails."""

    def __init__(self, settings: DeploymentSettings) -> None:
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
        host = self._children.address("gateway")
        return dataclasses.replace(self._settings.gateway, host=host, access_log=False)

    def _supervise(self) -> None:
        try:
            while not self._stopping.wait(_POLL_S):
                self.check()
        except FatalError as error:
            self._failure = error
