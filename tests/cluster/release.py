"""The installed chart, and a client of its Service."""

import contextlib
import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.cluster.node import HOST, NODE_PORT, TIMEOUT_S, is_ready
from tests.support.kubernetes import CHART
from tests.support.pictures import picture, user
from tests.support.programs import program
from tests.support.servers import Chatting, eventually

COMPONENTS = ("gateway", "llm", "encoder")
_KEY = "the-key"


def _values(hub_port):
    """The probes, hooks and security contexts are the chart's own."""
    common = {
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
        "env": [
            {"name": "HF_ENDPOINT", "value": f"http://{HOST}:{hub_port}"},
            {"name": "HF_HUB_DISABLE_TELEMETRY", "value": "1"},
        ],
    }
    # During an upgrade, a pod has a seventh of one emulated processor.
    slow = ["--dtype=float32", "--stall-timeout=600", "--canary-interval=3600"]
    small = ["--kv-cache-tokens=1024", "--max-batch-size=4"]
    return {
        "modelName": "tiny",
        "image": dict(registry="localhost", cpu="chiasm-cpu", tag="test", pullPolicy="Never"),
        "gpu": {"enabled": False},
        "apiKeys": {"keys": [_KEY]},
        "mtls": {"existingSecret": "certs"},
        "service": {"type": "NodePort", "nodePort": NODE_PORT},
        "gateway": common | {"replicas": 1},
        "encoder": common | {"args": slow},
        "llm": common | {"args": slow + small},
    }


class Release(Chatting):
    model = "tiny"

    def __init__(self, cluster, url, hub_port):
        self.cluster, self.namespace = cluster, cluster.namespace()
        self._hub_port, self._seeds = hub_port, itertools.count()
        # No retry hides a failure, and each request has a new connection, for the Service to place.
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=_KEY,
            max_retries=0,
            default_headers={"Connection": "close"},
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.namespace.create_certificates()

    def install(self, *settings):
        self.helm("install", CHART, "--wait", *_flags(settings), values=_values(self._hub_port))

    def upgrade(self, *settings):
        self.helm("upgrade", CHART, "--reuse-values", *_flags(settings))

    def helm(self, command, *arguments, values=None):
        arguments = (command, "vlm", *arguments, f"--timeout={TIMEOUT_S}s")
        return self.namespace.helm(*arguments, values=values, timeout_s=2 * TIMEOUT_S)

    def kubectl(self, *arguments):
        where = f"--kubeconfig={self.cluster.kubeconfig}", f"--namespace={self.namespace.name}"
        command = [program("kubectl"), *where, *arguments]
        return subprocess.check_output(command, text=True, timeout=TIMEOUT_S)

    def pods(self, component=""):
        """By name, with those that are terminating."""
        pods = {pod["metadata"]["name"]: pod for pod in self.namespace.list("pods")}
        return {name: pod for name, pod in pods.items() if f"-chiasm-{component}" in name}

    def wait_until(self, condition, what):
        """No container may restart meanwhile."""

        def holds():
            time.sleep(1)
            for name, pod in self.pods().items():
                for container in pod["status"].get("containerStatuses", []):
                    assert not container["restartCount"], (name, container["lastState"])
            return condition()

        eventually(holds, TIMEOUT_S, what)

    def wait_until_replaced(self, old):
        def replaced():
            pods = self.pods()
            return not pods.keys() & old and sum(map(is_ready, pods.values())) == len(COMPONENTS)

        self.wait_until(replaced, f"that {', '.join(old)} are replaced")

    def ask(self):
        """A question about a picture that no cache has, and its reply."""
        question = [user(picture(next(self._seeds), 56, 56), "What is this?")]
        return question, self.chat(question, max_tokens=2)

    @contextlib.contextmanager
    def under_load(self):
        """One client asks throughout, and no request may fail. Yields a list of what `ask` gave."""
        done, answers, failures = threading.Event(), [], []

        def load():
            while not done.wait(2):
                try:
                    answers.append(self.ask())
                except openai.APIError as error:
                    failures.append(f"{time.strftime('%X')} {error!r}")

        with ThreadPoolExecutor() as pool:
            client = pool.submit(load)
            try:
                yield answers
            finally:
                done.set()
        client.result()
        assert answers and not failures, "\n".join(failures)


def _flags(settings):
    return [f"--set={setting}" for setting in settings]
