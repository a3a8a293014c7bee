"""A real API server and controller manager on loopback, with no node, and Helm to talk to them."""

import base64
import contextlib
import json
import os
import secrets
import subprocess
from pathlib import Path

import httpx
import trustme
import yaml

from tests.support.ports import free_port
from tests.support.programs import program
from tests.support.servers import Process, eventually

CHART = Path(__file__).parents[2] / "helm/chiasm"
_CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount,garbagecollector,disruption"
_GROUPS = {
    "deployments": "apis/apps/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "statefulsets": "apis/apps/v1",
}


def helm(*arguments, values=None, env=None, timeout_s=120):
    """`values` come last, and so outrank any file among the arguments."""
    return subprocess.run(
        [program("helm"), *map(str, arguments), *(["--values=-"] if values else [])],
        input=json.dumps(values),
        env=os.environ | {"KUBECONFIG": os.devnull} | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )


def rendered(*arguments, values=None):
    done = helm("template", "vlm", CHART, "--namespace=team", *arguments, values=values)
    assert done.returncode == 0, done.stderr
    return [manifest for manifest in yaml.safe_load_all(done.stdout) if manifest]


def selects(selector, labels):
    return selector.items() <= labels.items()


class Cluster:
    def __init__(self, url, token, kubeconfig):
        headers = {"Authorization": f"Bearer {token}"}
        self.api = httpx.Client(base_url=url, headers=headers, verify=False, trust_env=False)
        self.kubeconfig = kubeconfig

    def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success

    def namespace(self):
        """A new one, which admits only Pods that meet the `restricted` standard."""
        labels = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
        metadata = {"generateName": "team-", "labels": labels}
        made = self.api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        namespace = Namespace(self, made.json()["metadata"]["name"])
        eventually(lambda: namespace.list("serviceaccounts"))
        return namespace

    def define(self, group, kind):
        """A custom resource that takes any fields."""
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = dict(name="v1", served=True, storage=True, schema={"openAPIV3Schema": schema})
        names = {"kind": kind, "plural": plural}
        spec = {"group": group, "names": names, "scope": "Namespaced", "versions": [version]}
        self.api.post(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            json={"metadata": {"name": f"{plural}.{group}"}, "spec": spec},
        ).raise_for_status()
        eventually(lambda: kind in self.api.get(f"/apis/{group}/v1").text)


class Namespace:
    def __init__(self, cluster, name):
        self.name = name
        self._cluster = cluster

    def call(self, method, path, body=None):
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        url = f"/{group}/namespaces/{self.name}/{path}"
        reply = self._cluster.api.request(method, url, json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def create_certificates(self, *more_names):
        """Makes the Secret `certs` for the inner services, and returns its authority."""
        authority, hosts = trustme.CA(), f"*.vlm-chiasm-llm.{self.name}"
        issued = authority.issue_cert(*more_names, "vlm-chiasm-llm", "vlm-chiasm-encoder", hosts)
        files = {
            "tls.crt": issued.cert_chain_pems[0],
            "tls.key": issued.private_key_pem,
            "ca.crt": authority.cert_pem,
        }
        data = {name: base64.b64encode(pem.bytes()).decode() for name, pem in files.items()}
        self.call("POST", "secrets", {"metadata": {"name": "certs"}, "data": data})
        return authority

    def list(self, resource):
        return self.call("GET", resource)["items"]

    def set_status(self, pod, status):
        url = f"/api/v1/namespaces/{self.name}/pods/{pod}/status"
        headers = {"Content-Type": "application/merge-patch+json"}
        self._cluster.api.patch(url, json={"status": status}, headers=headers)

    def helm(self, *arguments, values=None, timeout_s=120):
        """It must succeed without a warning, such as one about Pod Security or an unknown field."""
        env = {"KUBECONFIG": str(self._cluster.kubeconfig)}
        arguments = (*arguments, f"--namespace={self.name}")
        done = helm(*arguments, values=values, env=env, timeout_s=timeout_s)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def test_pod(self):
        """Creates the Pod of `helm test`, which would wait for a node to run it."""
        return self.call("POST", "pods", yaml.safe_load(self.helm("get", "hooks", "vlm")))


@contextlib.contextmanager
def running_cluster(folder, *, for_a_node=False):
    """`for_a_node` adds what a real kubelet needs. Its API must be on loopback too."""
    etcd, peer, url = (f"127.0.0.1:{free_port()}" for _ in range(3))
    token, kubeconfig = secrets.token_hex(16), folder / "kubeconfig"
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    certificate = trustme.CA().issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(folder / "key")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert")
    server = {"server": f"https://{url}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(json.dumps(config))
    cluster = Cluster(f"https://{url}", token, kubeconfig)
    with contextlib.ExitStack() as stack:

        def start(name, **options):
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
            return stack.enter_context(Process(None, program(name), *flags))

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=f"http://{etcd}",
            advertise_client_urls=f"http://{etcd}",
            listen_peer_urls=f"http://{peer}",
            unsafe_no_fsync="true",
            log_level="error",
        )
        start(
            "kube-apiserver",
            etcd_servers=f"http://{etcd}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=url.partition(":")[2],
            tls_cert_file=folder / "cert",
            tls_private_key_file=folder / "key",
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="https://cluster.test",
            service_account_key_file=folder / "key",
            service_account_signing_key_file=folder / "key",
            service_cluster_ip_range="10.96.0.0/16",
            kubelet_preferred_address_types="Hostname",
            disable_admission_plugins="TaintNodesByCondition",
        ).wait_until(cluster.is_ready, 120)
        start(
            "kube-controller-manager",
            kubeconfig=kubeconfig,
            controllers=_CONTROLLERS + ",endpointslice" * for_a_node,
            leader_elect="false",
            secure_port=0,
            kube_api_qps=200,
            kube_api_burst=200,
        )
        if for_a_node:
            start("kube-scheduler", kubeconfig=kubeconfig, leader_elect="false", secure_port=0)
        yield cluster
