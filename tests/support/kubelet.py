"""Stands in for a node: runs a namespace's Pods as local processes, and resolves its Services."""

import base64
import contextlib
import re
import threading
from collections import defaultdict

from tests.support.containers import Container, Network
from tests.support.kubernetes import selects
from tests.support.servers import START_TIMEOUT_S, eventually


class Pod(Container):
    def __init__(self, manifest, secrets, claims, folder, network):
        self.manifest, self.name = manifest, manifest["metadata"]["name"]
        self.labels = manifest["metadata"]["labels"]
        (self.spec,) = manifest["spec"]["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.spec.get("ports", [])}
        self.deleted = self.signalled = self.ready = False
        self._hook = None
        volumes = {volume["name"]: volume for volume in manifest["spec"].get("volumes", [])}
        mounts = {
            mount["mountPath"]: _fill(volumes[mount["name"]], secrets, claims, folder / self.name)
            for mount in self.spec.get("volumeMounts", [])
        }
        env = {entry["name"]: self._value(entry, secrets) for entry in self.spec.get("env", [])}
        assert "command" not in self.spec, "it would bypass the image's init process"

        def expand(found):
            return "$" if found[0] == "$$" else env.get(found[1], found[0])

        command = [re.sub(r"\$\$|\$\((\w+)\)", expand, word) for word in self.spec["args"]]
        super().__init__(command, env, mounts, network)

    def passes(self, probe):
        target = self.spec[f"{probe}Probe"]["httpGet"]
        reply = self.get(self.ports[target["port"]], target["path"], target["scheme"])
        return reply is not None and reply.is_success

    def stop(self):
        """Starts the preStop hook. A later call sends SIGTERM, once the hook has ended."""
        if not self.deleted and "lifecycle" in self.spec:
            self._hook = self.run(self.spec["lifecycle"]["preStop"]["exec"]["command"])
        self.deleted = True
        if not self.signalled and (not self._hook or self._hook.popen.poll() is not None):
            self.signalled = True
            self.process.popen.terminate()

    def _value(self, entry, secrets):
        source = entry.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            return secrets[reference["name"]][reference["key"]].decode()
        if reference := source.get("fieldRef"):
            return self.labels[
                re.fullmatch(r"metadata.labels\['(.+)'\]", reference["fieldPath"])[1]
            ]
        return entry["value"]


def _fill(volume, secrets, claims, folder):
    if claim := volume.get("persistentVolumeClaim"):
        return claims[claim["claimName"]]
    folder /= volume["name"]
    folder.mkdir(parents=True, exist_ok=True)
    for key, data in secrets[volume["secret"]["secretName"]].items() if "secret" in volume else ():
        (folder / key).write_bytes(data)
    return folder


class Kubelet:
    """A context manager. It restarts what exits, reports what is ready, and stops what is deleted.

    New Pods of the components in `delayed` wait.
    """

    def __init__(self, namespace, folder, claims):
        self.namespace = namespace
        self._folder, self._claims = folder, claims
        self._network = Network(folder)
        self._pods = {}
        self.delayed = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        with contextlib.ExitStack() as stack:
            for pod in self._pods.values():
                stack.callback(pod.close)

    def pods(self, component=None):
        assert self._thread.is_alive()
        found = [pod for pod in list(self._pods.values()) if pod.runs and not pod.deleted]
        chosen = [p for p in found if component in (None, p.labels["app.kubernetes.io/component"])]
        return sorted(chosen, key=lambda pod: pod.name)

    def wait_until_started(self, count):
        def started():
            pods = [pod for pod in self.pods() if "startupProbe" in pod.spec]
            for pod in pods:
                assert len(pod.runs) < 5, pod.runs[-2].log
            return len(pods) == count and all(pod.passes("startup") for pod in pods)

        eventually(started, START_TIMEOUT_S, "that the Pods pass their start-up probes")

    def _run(self):
        while not self._stopping.wait(0.3):
            manifests = {pod["metadata"]["uid"]: pod for pod in self.namespace.list("pods")}
            for uid, pod in self._pods.items():
                if uid not in manifests:
                    pod.stop()
            for uid in manifests.keys() - self._pods.keys():
                labels = manifests[uid]["metadata"]["labels"]
                if labels["app.kubernetes.io/component"] in self.delayed:
                    continue
                places = self._claims, self._folder, self._network
                self._pods[uid] = Pod(manifests[uid], self._secrets(), *places)
            self._network.publish(self._hosts())
            for pod in self._pods.values():
                again = pod.manifest["spec"]["restartPolicy"] == "Always" and not pod.deleted
                if not pod.runs or (again and pod.process.popen.poll() is not None):
                    pod.start()
                waits = "startupProbe" in pod.spec and not (pod.ready or pod.deleted)
                if waits and pod.passes("startup"):
                    self._report_ready(pod)

    def _report_ready(self, pod):
        """Dated long ago, to spare the tests a Deployment's minReadySeconds."""
        pod.ready = True
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        self.namespace.set_status(pod.name, {"phase": "Running", "conditions": [ready]})

    def _secrets(self):
        return {
            secret["metadata"]["name"]: {k: base64.b64decode(v) for k, v in secret["data"].items()}
            for secret in self.namespace.list("secrets")
        }

    def _hosts(self):
        """A Pod leaves at its SIGTERM: sooner than in a cluster, and harder on its callers."""
        hosts = defaultdict(list)
        for service in self.namespace.list("services"):
            name, spec = service["metadata"]["name"], service["spec"]
            for pod in self._pods.values():
                if pod.signalled or not selects(spec["selector"], pod.labels):
                    continue
                assert all(port["port"] == pod.ports[port["targetPort"]] for port in spec["ports"])
                if spec.get("publishNotReadyAddresses") or (pod.ready and not pod.deleted):
                    own = pod.manifest["spec"]
                    names = [name] + [f"{own.get('hostname')}.{name}"] * (
                        own.get("subdomain") == name
                    )
                    for host in [*names, *(f"{n}.{self.namespace.name}" for n in names)]:
                        hosts[host].append(pod.ip)
        return hosts
