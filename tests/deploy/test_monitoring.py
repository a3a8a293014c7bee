"""The chart's alerts and dashboard, through promtool."""

import json
import subprocess

import pytest
import yaml

from tests.support.kubernetes import CHART, rendered, selects
from tests.support.programs import program

RELEASE = {"namespace": "team", "app_kubernetes_io_instance": "vlm"}
QUEUE = "chiasm_gateway_stage_seconds_bucket"
# A sample a minute. Each alert's series as (name, labels, values that fire, values that do not).
CASES = {
    "ChiasmDown": [("chiasm_gateway_healthy", {}, "1x60 0x10", "0x60 1x10")],
    "ChiasmFailing": [
        ("chiasm_gateway_requests_total", {"code": "ok"}, "0+1000x70", "0+1000x70"),
        ("chiasm_gateway_requests_total", {"code": "timeout"}, "0+20x70", "0+5x70"),
        ("chiasm_gateway_requests_total", {"code": "invalid_image"}, "0x70", "0+500x70"),
    ],
    "ChiasmNumericFault": [
        ("chiasm_llm_requests_total", {"code": "numeric_fault"}, "0x60 1x10", "0x10 1x60")
    ],
    "ChiasmOverloaded": [
        ("chiasm_gateway_requests_total", {"code": "overloaded"}, "0+1x70", "0x67 1+1x3")
    ],
    "ChiasmQueueing": [
        (QUEUE, {"stage": "queue", "le": "10.0"}, "0+90x70", "0+99x70"),
        (QUEUE, {"stage": "queue", "le": "20.0"}, "0+100x70", "0+100x70"),
        (QUEUE, {"stage": "queue", "le": "+Inf"}, "0+100x70", "0+100x70"),
    ],
    "ChiasmEncodersBehind": [("chiasm_encoder_tiles_waiting", {}, "3x70", "0x60 500x10")],
    "ChiasmPreempting": [("chiasm_llm_preemptions_total", {}, "0+30x70", "0+1x70")],
    "ChiasmRestarting": [("process_start_time_seconds", {}, "1x50 2x5 3x5 4x7", "1x60 2x10")],
    "ChiasmReplicaDown": [
        ("chiasm_llm_encoders_known", {}, "2x70", "2x70"),
        ("chiasm_llm_encoders_up", {}, "1x70", "2x40 1x30"),
    ],
    "ChiasmSlowKernels": [("chiasm_llm_kernel_fallbacks", {}, "2x70", "0x70")],
}


@pytest.fixture(scope="module")
def manifests():
    return rendered(f"--values={CHART}/examples/76b-awq.yaml")


def only(manifests, kind):
    (found,) = (manifest for manifest in manifests if manifest["kind"] == kind)
    return found


def promtool(folder, *arguments, **files):
    for name, content in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(content))
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_on_its_fault_and_on_nothing_less(manifests, tmp_path):
    rules = only(manifests, "PrometheusRule")["spec"]
    assert [rule["alert"] for rule in rules["groups"][0]["rules"]] == list(CASES)

    def selector(name, labels):
        matchers = ",".join(f'{label}="{value}"' for label, value in labels.items())
        return f"{name}{{{matchers}}}"

    def series(name, labels, values):
        return {"series": selector(name, labels), "values": values}

    def case(alert, fires):
        inputs = []
        for name, labels, bad, good in CASES[alert]:
            own, other = (bad, good) if fires else (good, bad)
            inputs.append(series(name, labels | RELEASE | {"pod": "a"}, own))
            inputs.append(series(name, labels | RELEASE | {"namespace": "other"}, other))
        # An alert that fires must say which release it is about.
        firing = (RELEASE if fires else {}) | {"alertname": alert, "alertstate": "firing"}
        check = {
            "expr": f"count({selector('ALERTS', firing)}) or vector(0)",
            "eval_time": "70m",
            "exp_samples": [{"labels": "{}", "value": int(fires)}],
        }
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    cases = [case(alert, fires) for alert in CASES for fires in (True, False)]
    cases.append(case("ChiasmDown", True) | {"input_series": []})
    tests = {"rule_files": ["rules.yaml"], "tests": cases}
    promtool(tmp_path, "check", "rules", "--lint-fatal", "rules.yaml", rules=rules)
    promtool(tmp_path, "test", "rules", "tests.yaml", tests=tests)


def test_the_dashboard_has_valid_queries_about_this_release(manifests, tmp_path):
    (text,) = only(manifests, "ConfigMap")["data"].values()
    panels = json.loads(text)["panels"]
    source = yaml.safe_load((CHART / "files/dashboard.yaml").read_text())["panels"]
    assert len({(p["gridPos"]["x"], p["gridPos"]["y"]) for p in panels}) == len(source)
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    for query in queries:
        assert query.count("{") == query.count('{namespace="team", ') > 0
    rules = [
        {"record": f"panel:{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries)
    ]
    groups = {"groups": [{"name": "dashboard", "rules": rules}]}
    promtool(tmp_path, "check", "rules", "rules.yaml", rules=groups)


def test_the_service_monitor_scrapes_each_component_once(manifests):
    spec = only(manifests, "ServiceMonitor")["spec"]
    scraped = [
        service["spec"]["selector"]["app.kubernetes.io/component"]
        for service in manifests
        if service["kind"] == "Service"
        and selects(spec["selector"]["matchLabels"], service["metadata"]["labels"])
        and spec["endpoints"][0]["port"] in (port["name"] for port in service["spec"]["ports"])
    ]
    assert sorted(scraped) == ["encoder", "gateway", "llm"]
