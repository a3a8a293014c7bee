"""Real Chiasm processes on loopback, and clients for them."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import httpx
import openai
import psutil
import pytest

from chiasm.v1 import encoder_pb2, encoder_pb2_grpc, llm_pb2, llm_pb2_grpc
from tests.support.ports import free_port

CPU_FLOAT32 = ("--device=cpu", "--dtype=float32")
# For tests that count requests, among which the canary would appear.
NO_CANARY = "--canary-interval=100000"
START_TIMEOUT_S = 400


def eventually(condition, timeout_s=30, what="the condition"):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {timeout_s} s"
        time.sleep(0.05)
    return value


class Process:
    """`python -m module ...`, with its output in a file and a temporary folder of its own.

    Without a module, the first argument is the program.
    """

    def __init__(self, module, *arguments, env=None):
        python = [sys.executable, "-P", "-m", module] if module else []
        self._folder = tempfile.TemporaryDirectory(prefix="t")
        self.tmp = Path(self._folder.name, "tmp")
        self.tmp.mkdir()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.popen = subprocess.Popen(
                [*python, *map(str, arguments)],
                stdout=log,
                stderr=log,
                env={**os.environ, "TMPDIR": str(self.tmp), **(env or {})},
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = self.family()
        self.popen.send_signal(signal.SIGINT)
        psutil.wait_procs(family, timeout=0.1)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()
        print(self.log)  # pytest shows it if the test fails
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def family(self):
        """This process and its descendants."""
        if self.popen.poll() is not None:
            return []
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]

    def titled(self, title):
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if process.cmdline()[:1] == [title] else []
        return found

    def wait_until(self, condition, timeout_s=START_TIMEOUT_S):
        eventually(lambda: self.popen.poll() is not None or condition(), timeout_s)
        assert self.popen.poll() is None, self.log


class Chatting:
    """For whatever has an `http` client and an OpenAI `client` of a gateway."""

    def healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    @functools.cached_property
    def model(self):
        return self.client.models.list().data[0].id

    def chat(self, messages, **options):
        """Greedy, short and with log-probabilities, unless `options` say otherwise."""
        defaults = {"max_tokens": 8, "temperature": 0, "logprobs": True, "top_logprobs": 5}
        extra = {"ignore_eos": True} | options.pop("extra_body", {})
        return self.client.chat.completions.create(
            model=self.model, messages=messages, extra_body=extra, **defaults | options
        )


class Gateway(Process, Chatting):
    """A process that serves HTTP: `chiasm serve`, or a gateway alone."""

    def __init__(self, module, *arguments, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        if not any(str(argument).startswith("--grpc-port") for argument in arguments):
            arguments += ("--grpc-port=0",)
        super().__init__(module, *arguments, f"--port={self.port}", env=env)
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)


class Server(Gateway):
    """`chiasm serve`, with stubs for the inner services."""

    def __init__(self, model, *arguments, env=None):
        super().__init__("chiasm", "serve", model, *arguments, env=env)

    def address(self, service):
        (socket,) = self.tmp.glob(f"chiasm-*/{service}")
        return f"unix:{socket}"

    @functools.cached_property
    def llm(self):
        return llm_pb2_grpc.LlmServiceStub(grpc.insecure_channel(self.address("llm")))

    @functools.cached_property
    def encoder(self):
        return encoder_pb2_grpc.EncoderServiceStub(grpc.insecure_channel(self.address("encoder-0")))

    def load(self):
        return self.llm.Info(llm_pb2.LlmServiceInfoRequest(), timeout=30).load

    def encoder_info(self):
        return self.encoder.Info(encoder_pb2.EncoderServiceInfoRequest(), timeout=30)

    def wait_until_idle(self):
        def idle():
            load = self.load()
            return not (load.running or load.waiting or load.used_blocks)

        eventually(idle, what="no request and no block in use")


@contextlib.contextmanager
def serving(model, *arguments, env=None):
    with Server(model, *arguments, env=env) as server:
        server.wait_until(server.healthy)
        yield server


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def failure_of(module, *arguments):
    """Runs a command that must fail without a traceback, and returns its output."""
    with Process(module, *arguments) as process:
        status, log = process.popen.wait(START_TIMEOUT_S), process.log
    assert status > 0 and "Traceback" not in log, log
    return log


def error_of(call):
    """The HTTP status (None for an event in a stream), the code and the message of a failure."""
    with pytest.raises(openai.APIError) as caught:
        call()
    return getattr(caught.value, "status_code", None), caught.value.code, caught.value.message
