"""Metrics, request ids, logs and traces, from one `chiasm serve`."""

import contextlib
import http.server
import json
import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from chiasm.core.errors import FatalError
from chiasm.observe.logs import _Formatter
from chiasm.observe.origin import Origin
from chiasm.observe.tracing import Tracer
from chiasm.v1 import chat_pb2
from tests.support.gateways import chat_stub
from tests.support.metrics import Scrape, promtool_complaints
from tests.support.pictures import image_part, picture, user, words
from tests.support.servers import CPU_FLOAT32, NO_CANARY, error_of, eventually, serving

STAGES = ["parse", "hash", "queue", "decode", "encode", "transfer", "prefill", "relay"]
SECRET = "xyzzy-the-secret"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context=None):
        for group in request.resource_spans:
            service = attributes(group.resource)["service.name"]
            self.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return {(s, span.name): span for s, span in self.spans if span.trace_id.hex() == trace_id}


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


@pytest.fixture(scope="module")
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def watched(tiny, collector):
    logs = "--log-format=json", "--log-level=debug", f"--otlp-endpoint={collector.url}"
    small = "--max-batch-size=2", "--kv-cache-tokens=8192"
    env = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
    with serving(tiny, *CPU_FLOAT32, NO_CANARY, *logs, *small, env=env) as server:
        yield server


def scrape(server):
    return Scrape(server.http.get("/metrics").text)


def post(server, messages, headers=None, **fields):
    body = {"messages": messages, "max_tokens": 4, "ignore_eos": True} | fields
    return server.http.post("/v1/chat/completions", json=body, headers=headers)


def timing(reply):
    return {
        n: float(ms) for n, ms in re.findall(r"(\w+);dur=([\d.]+)", reply.headers["server-timing"])
    }


def lines_about(server, request_id):
    lines = [json.loads(line) for line in server.log.splitlines(keepends=True) if line[-1] == "\n"]
    return {line["process"]: line for line in lines if line.get("request_id") == request_id}


def test_the_timeline_has_every_stage_and_adds_up(watched):
    question, began = [user(picture(1, 900, 700))], time.monotonic()
    stages = timing(post(watched, question, max_tokens=1))
    elapsed_ms = 1e3 * (time.monotonic() - began)
    total = stages.pop("first_token")
    assert list(stages) == STAGES and sum(stages.values()) == pytest.approx(total, abs=0.5)
    assert total < elapsed_ms and all(stages[name] for name in ("decode", "encode", "prefill"))
    again = timing(post(watched, question, stream=True))
    assert again["decode"] == again["encode"] == again["transfer"] == 0


def test_counters_agree_with_what_the_client_was_told(watched):
    before, photo = scrape(watched), picture(2)
    questions = [[user(photo)], [user(photo)], [user("First a word", photo)]]
    replies = [post(watched, question) for question in questions]
    assert post(watched, [user("Hi")], temperature=-1).status_code == 400
    assert post(watched, [user(words(0, 9000))]).status_code == 400
    after = scrape(watched)

    def grown(name, **labels):
        return after(f"chiasm_{name}", **labels) - before(f"chiasm_{name}", **labels)

    for code, count in [("ok", 3), ("invalid_request", 1), ("context_length_exceeded", 1)]:
        assert grown("gateway_requests_total", code=code) == count
    assert grown("gateway_requests_total") == 5 and grown("llm_requests_total", code="ok") == 3
    usages = [
        reply.json()["usage"] | reply.json()["usage"]["prompt_tokens_details"] for reply in replies
    ]
    for kind, inner in [("prompt", "prompt"), ("cached", "cached"), ("completion", "generated")]:
        told = sum(usage[f"{kind}_tokens"] for usage in usages)
        assert (
            grown("gateway_tokens_total", kind=kind)
            == grown(f"llm_{inner}_tokens_total")
            == told
            > 0
        )
    tiles = usages[0]["image_tokens"] // 256
    assert grown("encoder_tiles_encoded_total") == grown("encoder_tiles_cached_total") == tiles
    assert grown("encoder_tiles_total") == 2 * tiles
    assert grown("gateway_token_seconds_count") == grown("gateway_first_token_seconds_count") == 3
    for stage in STAGES:
        told_ms = sum(timing(reply)[stage] for reply in replies)
        assert 1e3 * grown("gateway_stage_seconds_sum", stage=stage) == pytest.approx(
            told_ms, abs=0.2
        )


def test_gauges_follow_the_load_and_a_client_that_leaves_is_counted(watched):
    before = scrape(watched)
    body = {
        "messages": [user("Hi")],
        "max_tokens": 3000,
        "ignore_eos": True,
        "n": 5,
        "stream": True,
    }
    with watched.http.stream("POST", "/v1/chat/completions", json=body):
        eventually(lambda: scrape(watched)("vllm:num_requests_waiting") == 3)
        now = scrape(watched)
        assert now("vllm:num_requests_running", model_name=watched.model) == 2
        assert (now("chiasm_llm_requests_running"), now("chiasm_llm_requests_waiting")) == (2, 3)
        assert 0 < now("vllm:kv_cache_usage_perc") <= now("chiasm_llm_kv_cache_usage_ratio") < 1
        assert now("chiasm_gateway_requests_active") == now("chiasm_gateway_healthy") == 1
    eventually(lambda: not scrape(watched)("vllm:kv_cache_usage_perc"))
    after = scrape(watched)
    for service, count in [("gateway", 1), ("llm", 5)]:
        name = f"chiasm_{service}_requests_total"
        assert after(name, code="cancelled") - before(name, code="cancelled") == count
        assert after(f"chiasm_{service}_requests_active") == 0


def test_promtool_accepts_the_page_of_all_three_services(watched):
    page = watched.http.get("/metrics").text
    assert promtool_complaints(page) == []
    processes = [s.labels.get("process") for s in Scrape(page).series("process_cpu_seconds_total")]
    assert processes == [None, "encoder-0", "llm"]


def test_the_manual_lists_exactly_the_metrics_of_a_live_scrape(watched):
    listed, prefixes = set(), []
    manual = Path(__file__).parents[3].joinpath("docs/monitoring.md").read_text()
    for cell in re.findall(r"^\| (`.*?) \|", manual.partition("## The timeline")[0], re.M):
        names = re.findall("`(.*?)`", cell)
        if names[0].startswith("chiasm_"):
            prefixes = {names[0].replace("SERVICE", s) for s in ("gateway", "llm", "encoder")}
        else:
            listed |= {prefix + name for prefix in prefixes for name in names}
    live = re.findall(r"^# TYPE ((?:chiasm_|vllm:)\S+)", watched.http.get("/metrics").text, re.M)
    assert set(live) == listed | set(re.findall(r"vllm:\w+", manual))


def test_one_id_is_in_the_response_and_in_every_services_log(watched):
    reply = post(watched, [user(picture(3))], {"X-Request-Id": "mine-1"})
    assert reply.headers["x-request-id"] == "mine-1"
    eventually(lambda: lines_about(watched, "mine-1").keys() == {"gateway", "llm", "encoder"})
    line = lines_about(watched, "mine-1")["gateway"]
    assert (line["level"], line["code"], line["completion_tokens"]) == ("info", "ok", 4)

    message = chat_pb2.ChatMessage(role="user", content=[chat_pb2.Part(text="Hi")])
    request = chat_pb2.ChatRequest(messages=[message], max_tokens=1)
    call = chat_stub(watched).Chat(request, metadata=[("x-request-id", "mine-2")])
    assert list(call) and ("x-request-id", "mine-2") in call.initial_metadata()
    eventually(lambda: lines_about(watched, "mine-2").keys() == {"gateway", "llm"})


def test_every_response_has_an_id_and_an_unusable_one_is_replaced(watched):
    replies = [watched.http.get(path) for path in ("/health", "/nowhere", "/", "/v1/models/x")]
    replies += [post(watched, []), post(watched, [user("Hi")], stream=True)]
    for given in (b"with space", b"x" * 129, b"caf\xe9", b""):
        headers = {b"x-request-id": given, b"traceparent": b"\xff", b"tracestate": b"\xff"}
        replies.append(post(watched, [user(picture(4))], headers).raise_for_status())
    ids = {reply.headers["x-request-id"] for reply in replies}
    assert len(ids) == len(replies) and all(re.fullmatch("[0-9a-f]{24}", one) for one in ids)


def test_one_trace_crosses_the_three_services(watched, collector):
    trace_id, parent = "ab" * 16, "cd" * 8
    reply = post(watched, [user(picture(5))], {"traceparent": f"00-{trace_id}-{parent}-01"})
    root = "chiasm-gateway", "POST /v1/chat/completions"
    generate, encode = ("chiasm-llm", "Generate"), ("chiasm-encoder", "Encode")
    parents = {generate: root, encode: generate, ("chiasm-gateway", "parse"): root}
    parents |= {
        ("chiasm-llm", n): generate for n in ("hash", "queue", "fetch", "prefill", "generate")
    }
    parents |= {("chiasm-encoder", name): encode for name in ("decode", "encode")}
    eventually(lambda: collector.trace(trace_id).keys() == {root, *parents})
    spans, request_id = collector.trace(trace_id), reply.headers["x-request-id"]
    assert spans[root].parent_span_id.hex() == parent
    for child, owner in parents.items():
        assert spans[child].parent_span_id == spans[owner].span_id
        assert spans[child].start_time_unix_nano >= spans[owner].start_time_unix_nano
    for call in (root, generate, encode):
        assert attributes(spans[call])["chiasm.request_id"] == request_id
    assert lines_about(watched, request_id)["gateway"]["trace_id"] == trace_id


def test_no_prompt_picture_or_answer_reaches_a_log_or_a_trace(watched, collector):
    part = image_part(picture(6))
    answer = post(watched, [user(SECRET, part)], max_tokens=30, temperature=0)
    schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": SECRET}}}
    refused = [
        post(watched, [{"role": SECRET, "content": SECRET}]),
        post(watched, [user(SECRET)], model=SECRET),
        post(watched, [user(SECRET)], response_format=schema),
        post(watched, [user({"type": "image_url", "image_url": {"url": f"/{SECRET}.png"}})]),
    ]
    assert all(reply.is_client_error for reply in refused)
    assert any(SECRET in reply.text for reply in refused), "or this test shows nothing"
    last = refused[-1].headers["x-request-id"]
    eventually(lambda: last in str(collector.spans))
    recorded = watched.log + str(collector.spans)
    text = answer.json()["choices"][0]["message"]["content"]
    for private in (SECRET, part["image_url"]["url"][200:240], json.dumps(text)[1:-1]):
        assert private not in recorded


def test_a_restart_is_counted_and_a_server_side_error_is_logged_with_its_id(watched):
    watched.titled("chiasm-encoder")[0].kill()
    headers = {"x-request-id": "unlucky"}
    assert error_of(lambda: watched.chat([user(picture(7))], extra_headers=headers))[0] == 503
    now = scrape(watched)
    assert now("chiasm_gateway_healthy") == now("chiasm_llm_encoders_up") == 0
    assert now("chiasm_gateway_requests_total", code="backend_unavailable") == 1
    for line in lines_about(watched, "unlucky").values():
        assert line["level"] == "warning" and "encoder" in line["message"]
    eventually(watched.healthy, 200)
    now = scrape(watched)
    assert [now(f"chiasm_{s}_restarts_total") for s in ("gateway", "llm", "encoder")] == [0, 0, 1]


@pytest.mark.parametrize("as_json", [False, True], ids=["text", "json"])
def test_a_bugs_traceback_leaves_out_the_text_that_a_request_gave_it(as_json):
    try:
        try:
            {}[SECRET]
        except KeyError as inner:
            raise ValueError(SECRET) from inner
    except ValueError as error:
        record = logging.makeLogRecord({"msg": "failed", "exc_info": (ValueError, error, None)})
    formatter = _Formatter("gateway", as_json)
    assert SECRET in formatter.format(record)
    with Origin("the-id", {}).current():
        line = formatter.format(record)
    assert SECRET not in line and all(word in line for word in ("KeyError", "ValueError", "the-id"))


def test_traces_also_go_over_http(monkeypatch):
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with (
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as server,
        contextlib.ExitStack() as stack,
    ):
        threading.Thread(target=server.serve_forever).start()
        stack.callback(server.shutdown)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
        tracer = Tracer("gateway", f"http://127.0.0.1:{server.server_port}")
        tracer.start("Chat", Origin("id", {})).end({}, {}, "It broke.")
        tracer.flush()
    assert [(span.name, span.status.message) for _, span in collector.spans] == [
        ("Chat", "It broke.")
    ]
    with pytest.raises(FatalError, match="must begin with http"):
        Tracer("gateway", "collector:4317")
