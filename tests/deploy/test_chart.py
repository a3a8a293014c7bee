"""The chart against a real API server, where its Pods are created and stay Pending."""

import json
from collections import Counter

import pytest
import typer
import yaml

import chiasm
from chiasm.core.limits import MAX_REQUEST_BYTES
from chiasm.options import CommonOptions
from chiasm.options.adapters import read_adapters
from tests.support.kubernetes import CHART, helm, rendered, selects
from tests.support.options_page import commands
from tests.support.servers import eventually

MODEL = {"model": "org/model"}
# Every optional value at once.
POD_FIELDS = {
    "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
    "volumes": [{"name": "more", "configMap": {"name": "more"}}],
    "volumeMounts": [{"name": "more", "mountPath": "/more"}],
    "nodeSelector": {"pool": "a"},
    "tolerations": [{"key": "pool", "operator": "Exists"}],
    "affinity": {"podAffinity": {}},
    "topologySpreadConstraints": [
        {
            "topologyKey": "zone",
            "maxSkew": 1,
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {},
        }
    ],
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "a"},
    "maxUnavailable": "10%",
    "resources": {"limits": {"cpu": 4, "memory": "9Gi"}},
}
EVERYTHING = {
    "model": "/cache/my model",
    "modelName": "1.5",
    "revision": "0123456",
    "image": {"registry": "registry.example.com/team/", "tag": "1", "pullSecrets": ["pull"]},
    "gpu": {"resource": "nvidia.com/mig-3g.40gb"},
    "listenAddress": "::",
    "startupTimeoutSeconds": 1_000_000,
    "hub": {"token": "hf_secret"},
    "apiKeys": {"keys": ["one", "two"]},
    "tls": {"existingSecret": "tls"},
    "mtls": {"existingSecret": "mtls"},
    "cache": {"existingClaim": "models"},
    "tracing": {"endpoint": "http://collector:4317"},
    "gateway": POD_FIELDS,
    "encoder": POD_FIELDS | {"surge": "never"},
    "llm": POD_FIELDS | {"tp": 4, "surge": "always", "args": ["--session-len=8192"]},
    "service": {"type": "LoadBalancer", "port": 443, "annotations": {"a": "b"}},
    "ingress": {"enabled": True, "className": "x", "tlsSecret": "tls", "annotations": {"a": "b"}},
    "networkPolicy": {
        "clients": [{"podSelector": {"matchLabels": {"role": "client"}}}],
        "monitors": [{"podSelector": {"matchLabels": {"role": "prometheus"}}}],
    },
    "podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": None},
}
# Each case's Pods, as (component, GPUs): count.
EXPECTED = {
    "headline": {("gateway", 0): 2, ("encoder", 1): 1, ("llm", 2): 1},
    "everything": {("gateway", 0): 2, ("encoder", 1): 1, ("llm", 4): 1},
    "cpu": {("gateway", 0): 1, ("encoder", 0): 1, ("llm", 0): 1},
    "one-gpu": {("gateway", 0): 2, ("llm", 1): 1},
    "qwen": {("gateway", 0): 2, ("llm", 1): 1},
    "lora": {("gateway", 0): 2, ("llm", 1): 1},
    "tenants": {("gateway", 0): 2, ("encoder", 1): 1, ("llm", 1): 2},
    "text-only": {("gateway", 0): 2, ("llm", 1): 2},
    "several-nodes": {("gateway", 0): 2, ("encoder", 1): 2, ("llm", 2): 4},
    # The autoscalers would add the rest. It comes last, so the others show that they need no CRD.
    "76b-awq": {("gateway", 0): 1, ("encoder", 1): 1, ("llm", 2): 1},
}


def component(manifest):
    return manifest["metadata"]["labels"]["app.kubernetes.io/component"]


def gpus(pod):
    limits = pod["spec"]["containers"][0]["resources"].get("limits", {})
    return sum(int(count) for name, count in limits.items() if name.startswith("nvidia.com/"))


def parsed(container):
    """The options that the container's own program makes of its arguments."""
    program, *arguments = container["args"]
    if program == "sh":
        program, arguments = "chiasm-llm", arguments[3:]
    parser = commands()[program.removeprefix("chiasm-")]
    try:
        return parser.make_context(program, arguments).params
    except typer.BadParameter as error:
        pytest.fail(error.format_message())


def test_every_example_is_a_case_and_versions_agree():
    assert {path.stem for path in CHART.glob("examples/*")} <= EXPECTED.keys()
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == chiasm.__version__


@pytest.mark.parametrize("case", EXPECTED)
def test_it_installs_upgrades_and_uninstalls_in_a_restricted_namespace(cluster, case):
    values, arguments = None, [f"--values={CHART}/examples/{case}.yaml"]
    if case == "headline":
        arguments = ["--set", "model=OpenGVLab/InternVL2-40B,llm.tp=2"]
    elif case == "everything":
        values, arguments = EVERYTHING, []
    elif case == "76b-awq":
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.define("monitoring.coreos.com", kind)
    assert helm("lint", "--strict", CHART, *arguments, values=values).returncode == 0
    namespace = cluster.namespace()
    notes = namespace.helm("install", "vlm", CHART, *arguments, values=values)
    assert f"helm test vlm --namespace {namespace.name}" in notes

    eventually(lambda: len(namespace.list("pods")) >= sum(EXPECTED[case].values()))
    pods = namespace.list("pods")
    assert Counter((component(pod), gpus(pod)) for pod in pods) == EXPECTED[case]
    for pod in pods:
        (container,) = pod["spec"]["containers"]
        probe, grace_s = container["startupProbe"], pod["spec"]["terminationGracePeriodSeconds"]
        assert probe["periodSeconds"] * probe["failureThreshold"] > 20 * 60
        assert parsed(container)["drain_timeout"] + 10 < grace_s
        if gpus(pod) and case not in ("headline", "everything"):
            assert parsed(container)["require_kernels"]
        if component(pod) == "gateway":
            limit_gib = int(container["resources"]["limits"]["memory"].removesuffix("Gi"))
            assert parsed(container)["request_memory_mib"] + 1024 <= limit_gib * 1024
        if case == "lora":
            assert list(read_adapters(parsed(container)["lora_modules"])) == [
                "invoices",
                "receipts",
            ]
        assert "hf_secret" not in json.dumps(pod)
        if component(pod) == "llm":
            volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
            (shm,) = (m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm")
            assert volumes[shm]["emptyDir"]["medium"] == "Memory"

    def budgeted():
        budgets = namespace.list("poddisruptionbudgets")
        return sum(budget["status"]["expectedPods"] for budget in budgets) == len(pods)

    eventually(budgeted)
    workloads = {w["metadata"]["name"] for w in namespace.list("deployments")}
    for scaler in namespace.list("horizontalpodautoscalers"):
        assert scaler["spec"]["scaleTargetRef"]["name"] in workloads
    namespace.call("DELETE", f"pods/{namespace.test_pod()['metadata']['name']}")

    namespace.helm("upgrade", "vlm", CHART, *arguments, "--set=logs.level=debug", values=values)

    def upgraded():
        new = [pod for pod in namespace.list("pods") if "--log-level=debug" in json.dumps(pod)]
        return set(map(component, new)) == set(map(component, pods))

    eventually(upgraded)

    namespace.helm("uninstall", "vlm")
    eventually(lambda: not namespace.list("pods"), 60)
    for resource in ("services", "secrets", "networkpolicies", "horizontalpodautoscalers"):
        assert not namespace.list(resource)
    kept = case in ("one-gpu", "several-nodes", "76b-awq")
    assert len(namespace.list("persistentvolumeclaims")) == kept


def test_a_release_changes_shape_and_may_have_the_longest_name(cluster):
    namespace, name = cluster.namespace(), "a.b" + "c" * 50
    namespace.helm("install", name, CHART, values=MODEL)
    changed = MODEL | {"llm": {"tp": 2, "nodes": 2}, "encoder": {"colocate": True}}
    namespace.helm("upgrade", name, CHART, values=changed)
    # One new gateway has surged, and the old two wait for it to be ready.
    expected = {("gateway", 0): 3, ("llm", 1): 2}
    eventually(lambda: Counter((component(p), gpus(p)) for p in namespace.list("pods")) == expected)


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ("model=", "Name a model"),
        ("llm.tensorParallel=2", "tensorParallel"),
        ("replicas=2", "replicas"),
        ("llm.tp=0", "tp"),
        ("logs.format=xml", "format"),
        ("apiKeys.keys={a b}", "keys"),
        ("llm.tp=3,llm.nodes=2", "multiple of llm.nodes"),
        ("llm.tp=2,llm.nodes=2,llm.autoscaling.enabled=true", "needs llm.nodes=1"),
        ("encoder.colocate=true,encoder.autoscaling.enabled=true", "pods of their own"),
        ("llm.autoscaling.enabled=true,llm.autoscaling.minReplicas=9", "above its maxReplicas"),
        ("hub.token=a,hub.existingSecret=b", "either hub.token"),
        ("apiKeys.keys={a},apiKeys.existingSecret=b", "either apiKeys.keys"),
        ("cache.persistent=true,cache.existingClaim=a", "either cache.persistent"),
        ("ingress.enabled=true", "without keys"),
        ("service.type=NodePort", "without keys"),
    ],
)
def test_wrong_values_are_refused_by_name(settings, complaint):
    done = helm("template", "vlm", CHART, "--set=model=a/b", f"--set={settings}")
    assert done.returncode and complaint in done.stderr


def test_the_schema_is_closed_wherever_the_chart_owns_the_keys():
    def check(schema):
        assert ("properties" in schema) == (schema.get("additionalProperties") is False)
        for inner in schema.get("properties", {}).values():
            check(inner)

    check(json.loads((CHART / "values.schema.json").read_text()))


def test_only_new_keys_replace_the_gateways():
    def templates(keys):
        manifests = rendered(values=MODEL | {"apiKeys": {"keys": keys}})
        return {component(m): m["spec"]["template"] for m in manifests if m["kind"] == "Deployment"}

    old, new = templates(["a"]), templates(["b"])
    assert [name for name in old if old[name] != new[name]] == ["gateway"]


@pytest.mark.parametrize(
    "cache, shared",
    [
        ({}, False),
        ({"persistent": True, "accessMode": "ReadWriteOnce"}, False),
        ({"persistent": True}, True),
        ({"existingClaim": "models"}, True),
    ],
)
def test_compiled_kernels_stay_off_a_volume_that_nodes_share(cache, shared):
    for manifest in rendered(values=MODEL | {"cache": cache}):
        if manifest["kind"] == "Deployment" and component(manifest) != "gateway":
            (container,) = manifest["spec"]["template"]["spec"]["containers"]
            (folder,) = (e["value"] for e in container["env"] if e["name"] == "TRITON_CACHE_DIR")
            assert folder == ("/tmp/triton" if shared else "/cache/triton")


@pytest.mark.parametrize("narrowed", [False, True], ids=["default", "narrowed"])
def test_the_network_policies_keep_the_inner_services_inner(narrowed):
    policy = {"networkPolicy": EVERYTHING["networkPolicy"]} if narrowed else {}
    manifests = rendered(values=MODEL | policy | {"llm": {"tp": 2, "nodes": 2}})
    templates = [m["spec"].get("template", m) for m in manifests]
    pods = {component(t): t for t in templates if "containers" in t["spec"]}
    labels = {name: pod["metadata"]["labels"] for name, pod in pods.items()}
    labels |= {role: {"role": role} for role in ("client", "prometheus")}
    labels["other release"] = labels["gateway"] | {"app.kubernetes.io/instance": "other"}

    def admitted(target, port_name):
        ports = {
            p["name"]: p["containerPort"] for p in pods[target]["spec"]["containers"][0]["ports"]
        }
        (policy,) = (
            m["spec"]
            for m in manifests
            if m["kind"] == "NetworkPolicy"
            and selects(m["spec"]["podSelector"]["matchLabels"], labels[target])
        )
        port = {"port": ports.get(port_name, 40000)}
        rules = [rule for rule in policy["ingress"] if port in rule.get("ports", [port])]
        anyone = [{"podSelector": {"matchLabels": {}}}]
        peers = [p["podSelector"]["matchLabels"] for r in rules for p in r.get("from", anyone)]
        return {name for name in labels if any(selects(peer, labels[name]) for peer in peers)}

    assert admitted("encoder", "grpc") == {"llm"}
    assert admitted("llm", "grpc") == {"gateway", "llm"}
    assert admitted("llm", "nodes") == admitted("llm", "any other") == {"llm"}
    for port in ("http", "grpc"):
        assert admitted("gateway", port) == ({"client", "test"} if narrowed else set(labels))
    assert admitted("encoder", "monitor") == (
        {"prometheus", "encoder"} if narrowed else set(labels)
    )


@pytest.mark.parametrize(("example", "tiles"), [("76b-awq", "16"), ("tenants", "2")])
def test_an_exposed_example_passes_any_request_and_scales_its_encoders(example, tiles):
    manifests = {
        (m["kind"], component(m)): m for m in rendered(f"-f{CHART}/examples/{example}.yaml")
    }
    annotations = manifests["Ingress", "gateway"]["metadata"]["annotations"]
    proxy = {name.partition("/proxy-")[2]: value for name, value in annotations.items()}
    assert int(proxy["body-size"].removesuffix("m")) << 20 >= MAX_REQUEST_BYTES
    assert int(proxy["read-timeout"]) > CommonOptions().request_timeout
    assert proxy["buffering"] == "off"
    (metric,) = manifests["HorizontalPodAutoscaler", "encoder"]["spec"]["metrics"]
    assert metric["pods"]["target"]["averageValue"] == tiles


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"model": "org/other"}, False),
        ({"revision": "1"}, False),
        ({"adapters": {"a": "org/a"}}, False),
        ({"logs": {"level": "debug"}}, True),
    ],
)
def test_pods_share_a_hostname_exactly_if_they_can_work_together(change, same):
    def hostnames(values):
        deployments = [m for m in rendered(values=values) if m["kind"] == "Deployment"]
        return {m["spec"]["template"]["spec"]["hostname"] for m in deployments}

    (old,), (new,) = hostnames(MODEL), hostnames(MODEL | change)
    assert (old == new) == same
