"""Runs containers' commands as local processes, each at a loopback address of its own."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import httpx

from tests.support.servers import Process

# Containers have fixed ports, so test processes that run side by side need different addresses.
_ADDRESSES = (f"127.{1 + os.getpid() // 256 % 250}.{os.getpid() % 256}.{n}" for n in range(1, 255))


class Network:
    """Names that the containers can resolve, and no others."""

    def __init__(self, folder):
        self.file = folder / "hosts.json"
        self.publish({})

    def publish(self, hosts):
        self.file.with_suffix(".new").write_text(json.dumps(hosts))
        self.file.with_suffix(".new").replace(self.file)


class Container:
    """`mounts` maps the container's folders to real ones. `runs` has a process for each start."""

    def __init__(self, command, env, mounts, network):
        self.ip = next(_ADDRESSES)
        self.runs = []
        self._mounts = mounts
        self._stack = contextlib.ExitStack()
        self._command = [self.localized(word) for word in command]
        self._env = {name: self.localized(value) for name, value in env.items()} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(Path(__file__).with_name("resolver")), os.getenv("PYTHONPATH")])
            ),
            "TEST_HOSTS": str(network.file),
        }

    def localized(self, text):
        for inside, outside in self._mounts.items():
            if found := re.match(f"(--[a-z-]+=)?{inside}(?=/|$)", text):
                return f"{found[1] or ''}{outside}{text[found.end() :]}"
        return text.replace("0.0.0.0", self.ip)

    @property
    def process(self):
        return self.runs[-1]

    def start(self):
        self.runs.append(self.run(self._command))

    def run(self, command):
        return self._stack.enter_context(Process(None, *command, env=self._env))

    def close(self):
        self._stack.close()

    def get(self, port, path, scheme="HTTP"):
        """None if nothing listens."""
        with contextlib.suppress(httpx.TransportError):
            url = f"{scheme.lower()}://{self.ip}:{port}{path}"
            return httpx.get(url, trust_env=False, verify=False)
