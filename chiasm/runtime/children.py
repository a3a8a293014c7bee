"""Services that run as supervised children of this process."""

import dataclasses
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from chiasm.models.checkpoint import FOLDER_VARIABLE, Checkpoint
from chiasm.observe import RESTARTS_VARIABLE
from chiasm.options import CommonOptions, ComputeOptions, EncoderOptions, to_arguments
from chiasm.runtime.gpu_claim import claims_environment
from chiasm.runtime.process import spawn
from chiasm.runtime.supervisor import HealthChecks, Supervised
from chiasm.transport.probe import responds

EXIT_S = 3.0


class Children:
    """A group of supervised services, which talk over Unix sockets in a private folder."""

    def __init__(self, common: CommonOptions, compute: ComputeOptions) -> None:
        # The address of each child's probes and metrics, by the child's name.
        self.monitors: dict[str, str] = {}
        self.common = common
        self._compute = compute
        self._services: list[Supervised] = []
        # Not a TemporaryDirectory, which any forked child of a user's script deletes as it exits.
        self.folder = Path(tempfile.mkdtemp(prefix="chiasm-"))

    def address(self, name: str) -> str:
        return f"unix:{self.folder}/{name}"

    def add(
        self,
        name: str,
        title: str,
        checkpoint: Checkpoint,
        arguments: Sequence[str],
        env: Mapping[str, str] | None = None,
    ) -> Supervised:
        """`name` is gateway, llm, llm-N or encoder-N, and `title` is what the log calls it."""
        monitor = self.monitors[name] = self.address(f"{name}.monitor")
        module = f"chiasm_{name.partition('-')[0]}"
        line = [*to_arguments(self.common), *arguments, f"--monitor={monitor}"]
        # Only the gateway needs the API keys, so other children do not inherit them.
        fixed = {FOLDER_VARIABLE: str(checkpoint.folder), "CHIASM_API_KEYS": "", **(env or {})}

        def start(restarts: int) -> subprocess.Popen[bytes]:
            variables = fixed | {RESTARTS_VARIABLE: str(restarts)}
            return spawn(module, [*line, "--", checkpoint.name], env=variables)

        live, ready = (partial(responds, monitor, path) for path in ("/livez", "/readyz"))
        probes = HealthChecks(live, ready, self._compute.stall_timeout)
        self._services.append(Supervised(title, start, probes))
        return self._services[-1]

    def add_encoders(
        self, checkpoint: Checkpoint, options: EncoderOptions, devices: Sequence[str]
    ) -> list[str]:
        """Starts one encoder on each device. Returns their addresses."""
        addresses = [self.address(f"encoder-{number}") for number in range(len(devices))]
        for number, (address, device) in enumerate(zip(addresses, devices, strict=True)):
            own = dataclasses.replace(options, encoder_device=device)
            arguments = [*to_arguments(self._compute, own), f"--listen={address}"]
            title = "encoder" if len(devices) == 1 else f"encoder {number}"
            env = claims_environment(self.folder, [device])
            self.add(f"encoder-{number}", title, checkpoint, arguments, env)
        return addresses

    def check(self, *, restart: bool = True) -> None:
        for service in self._services:
            service.check(restart=restart)

    def stop(self) -> None:
        try:
            for service in self._services:
                service.terminate()
            deadline = time.monotonic() + EXIT_S
            for service in self._services:
                service.wait_or_kill(deadline)
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
