"""Runs fake_gateway.py as a process that a test can kill."""

import os
import subprocess
import sys
from collections import Counter

import httpx

from tests.support import fake_gateway
from tests.support.ports import free_port
from tests.support.servers import eventually


class Fake:
    def __init__(self, **settings):
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.start(**settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._http.close()

    def start(self, **settings):
        env = os.environ | {f"FAKE_{name.upper()}": str(value) for name, value in settings.items()}
        command = [sys.executable, "-P", fake_gateway.__file__, str(self._port)]
        self._process = subprocess.Popen(command, env=env)
        eventually(self.state, 120)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def state(self):
        """Its counters, and the last request's `body`."""
        try:
            return Counter(self._http.get("/health").json())
        except httpx.TransportError:
            return Counter()
