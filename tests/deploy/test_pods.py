"""The chart's Pods, taken from the API server and run as local processes."""

import contextlib
import itertools
import json
import random
import re
import shutil
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import openai
import pytest

from tests.support.kubelet import Kubelet
from tests.support.kubernetes import CHART, rendered
from tests.support.metrics import Scrape, promtool_complaints
from tests.support.pictures import picture, user
from tests.support.servers import Chatting, error_of, eventually

FLOAT32 = ["--dtype=float32"]
KEY = "the-key"
ONE_TILE = {"max_dynamic_patch": 1}


class Release(Chatting):
    """Installs the chart for the tiny model, which it finds on an existing claim."""

    def __init__(self, stack, cluster, folder, tiny, values):
        self.namespace = cluster.namespace()
        authority = self.namespace.create_certificates("vlm.test")
        values = values | {
            "model": "/cache/tiny",
            "modelName": "tiny",
            "gpu": {"enabled": False},
            "cache": {"existingClaim": "models"},
            "gateway": {"replicas": 1},
            "apiKeys": {"keys": [KEY, "another"]},
            "tls": {"existingSecret": "certs"},
            "mtls": {"existingSecret": "certs"},
        }
        self.namespace.helm("install", "vlm", CHART, values=values)
        (folder / "models").mkdir()
        (folder / "models/tiny").symlink_to(tiny)
        kubelet = Kubelet(self.namespace, folder, {"models": folder / "models"})
        self.kubelet = stack.enter_context(kubelet)
        self.pods = kubelet.pods
        kubelet.wait_until_started(3)
        self.models = folder / "models"
        self._trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        self._trust.check_hostname = False
        self.connect()
        eventually(self.healthy, 100)

    def connect(self):
        """To a gateway that the Service would send to."""
        gateway = random.choice(eventually(lambda: [p for p in self.pods("gateway") if p.ready]))
        url = f"https://{gateway.ip}:{gateway.ports['http']}"
        self.http = openai.DefaultHttpxClient(base_url=url, verify=self._trust, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=self.http
        )


def scrape(pod):
    return Scrape(pod.get(pod.ports["monitor"], "/metrics").text)


@pytest.fixture(scope="class")
def release(request, cluster, tmp_path_factory, tiny):
    with contextlib.ExitStack() as stack:
        yield Release(stack, cluster, tmp_path_factory.mktemp("node"), tiny, request.cls.VALUES)


class TestSeparateEncoders:
    VALUES: ClassVar = {"llm": {"args": FLOAT32}, "encoder": {"args": FLOAT32}}

    def test_the_pods_pass_their_probes_and_answer(self, release, reference):
        for pod in release.pods():
            assert pod.passes("readiness") and pod.passes("liveness") and len(pod.runs) == 1
        question = [user(picture(0), "What is this?")]
        reference.check(question, release.chat(question))
        assert release.http.get("/v1/models").status_code == 401

    def test_helm_test_passes(self, release):
        release.namespace.test_pod()
        (pod,) = eventually(lambda: release.pods("test"))
        assert pod.process.popen.wait(60) == 0, pod.process.log
        assert "'image_tokens': 256" in pod.process.log
        release.namespace.call("DELETE", f"pods/{pod.name}")
        eventually(lambda: not release.pods("test"))

    def test_every_metric_that_the_chart_names_is_in_a_live_scrape(self, release):
        pages = [pod.get(pod.ports["monitor"], "/metrics").text for pod in release.pods()]
        assert [line for page in pages for line in promtool_complaints(page)] == []
        live = Scrape(*pages)
        manifests = rendered(f"--values={CHART}/examples/76b-awq.yaml")
        for kind in ("PrometheusRule", "ConfigMap", "HorizontalPodAutoscaler"):
            text = json.dumps([m for m in manifests if m["kind"] == kind]).replace("\\", "")
            named = re.findall(r"\b((?:chiasm|process)_\w+)(\{[^}]*\})?", text)
            assert len(named) >= 3
            for name, matchers in named:
                assert live.series(name), name
                for label, values in re.findall(r'\b(code|stage)=~?"([^"]*)"', matchers):
                    assert all(live.series(name, **{label: v}) for v in values.split("|"))

    def test_the_model_changes_under_load_while_its_llm_is_slow_to_start(self, release, tiny):
        other = shutil.copytree(tiny, release.models / "other")
        config = json.loads((tiny / "config.json").read_text())
        (other / "config.json").write_text(json.dumps(config | {"edition": 2}))
        old, (encoder,), seeds = release.pods(), release.pods("encoder"), itertools.count(1000)

        def answer_until(condition):
            def answered():
                release.connect()
                release.chat([user(picture(next(seeds)))], max_tokens=1, extra_body=ONE_TILE)
                time.sleep(0.7)
                return condition()

            eventually(answered, 200)

        release.kubelet.delayed.add("llm")
        release.namespace.helm(
            "upgrade", "vlm", CHART, "--reuse-values", "--set=model=/cache/other"
        )
        answer_until(lambda: encoder.deleted)
        # The new encoder has replaced the old one, which the old LLM pod still needs.
        until = time.monotonic() + 3
        answer_until(lambda: time.monotonic() > until)
        assert not encoder.signalled
        release.kubelet.delayed.clear()
        answer_until(lambda: all(pod.process.popen.poll() == 0 for pod in old))
        assert [pod.spec["args"][-1] for pod in release.pods()] == ["/cache/other"] * 3

    def test_an_encoder_is_added_and_another_drained_under_load(self, release, reference):
        (old,), seeds, done = release.pods("encoder"), itertools.count(100), threading.Event()

        def client():
            answers = []
            while not done.is_set():
                question = [user(picture(next(seeds)))]
                answers.append((question, release.chat(question, max_tokens=2)))
            return answers

        def served(pod):
            return scrape(pod)("chiasm_encoder_requests_total", code="ok")

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(client) for _ in range(4)]
            try:
                release.namespace.helm(
                    "upgrade", "vlm", CHART, "--reuse-values", "--set=encoder.replicas=2"
                )
                release.kubelet.wait_until_started(4)
                (new,) = set(release.pods("encoder")) - {old}
                eventually(lambda: served(new) >= 3, 60)
                eventually(lambda: scrape(old)("chiasm_encoder_requests_active"), 60)
                release.namespace.call("DELETE", f"pods/{old.name}")
                assert old.process.popen.wait(60) == 0
                before = served(new)
                eventually(lambda: served(new) >= before + 8, 60)
            finally:
                done.set()
        for finished in clients:
            reference.check(*finished.result()[-1])

    def test_no_probe_fails_because_another_service_is_down(self, release):
        (gateway,), (llm,) = release.pods("gateway"), release.pods("llm")
        for name, cause, rest in [
            ("encoder", "No encoder", [gateway, llm]),
            ("llm", "No LLM service", [gateway]),
        ]:
            none = {"metadata": {"name": f"vlm-chiasm-{name}"}, "spec": {"replicas": 0}}
            release.namespace.call("PUT", f"deployments/vlm-chiasm-{name}/scale", none)
            eventually(lambda cause=cause: cause in release.http.get("/health").text)
            for pod in rest:
                assert all(map(pod.passes, ("readiness", "liveness")))
                assert len(pod.runs) == 1
            # A gateway that started now would wait, and not replace one that works.
            assert not gateway.passes("startup")


class TestTwoNodesWithAColocatedEncoder:
    VALUES: ClassVar = {
        "llm": {"tp": 2, "nodes": 2, "args": FLOAT32},
        "encoder": {"colocate": True},
    }

    def test_the_nodes_join_and_answer(self, release, reference):
        question = [user(picture(0), "What is this?")]
        reference.check(question, release.chat(question))
        first, second = (pod.process for pod in release.pods("llm"))
        assert first.titled("chiasm-rank-0") and first.titled("chiasm-encoder")
        assert second.titled("chiasm-rank-1") and len(second.family()) == 2

    def test_the_encoder_is_restarted_alone(self, release, reference):
        leader, _ = release.pods("llm")
        leader.process.titled("chiasm-encoder")[0].kill()
        eventually(lambda: not release.healthy())
        reference.check([user("Hi")], release.chat([user("Hi")]))
        assert leader.passes("readiness")
        eventually(release.healthy, 200)
        reference.check([user(picture(1))], release.chat([user(picture(1))]))
        assert scrape(leader)("chiasm_encoder_restarts_total") == 1 and len(leader.runs) == 1

    def test_a_lost_rank_restarts_the_whole_group_and_both_logs_name_it(self, release, reference):
        pods = release.pods("llm")
        stream = release.chat([user("Hi")], max_tokens=30_000, stream=True)
        pods[1].process.titled("chiasm-rank-1")[0].kill()
        _, code, message = error_of(lambda: list(stream))
        assert code == "backend_unavailable" and "Rank 1 was killed" in message
        for pod in pods:
            assert pod.runs[0].popen.wait(30) == 1 and "Rank 1 was killed" in pod.runs[0].log
        eventually(release.healthy, 200)
        reference.check([user(picture(2))], release.chat([user(picture(2))]))
        assert [len(pod.runs) for pod in release.pods()] == [1, 2, 2]
