"""`ChatService`, which must answer and fail as REST does."""

import json
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from chiasm.transport.addresses import listen
from chiasm.v1.chat_pb2 import ChatRequest, ChatServiceInfoRequest
from tests.support.gateways import TOOLS_TEMPLATE, ask, chat_stub, gateway_beside, grpc_address
from tests.support.pictures import file_of, picture, user, words
from tests.support.ports import free_port
from tests.support.servers import eventually, failure_of

FILE = file_of(picture(0))
STATUS = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 413: "INVALID_ARGUMENT"}


@pytest.fixture(autouse=True)
def ends_idle(server):
    yield
    server.wait_until_idle()


def request(*parts, **fields):
    content = [{"text": p} if isinstance(p, str) else {"image": {"data": p}} for p in parts]
    fields = {"max_tokens": 8, "temperature": 0, "ignore_eos": True} | fields
    return ChatRequest(messages=[{"role": "user", "content": content}], **fields)


def test_info_and_health(server):
    info = chat_stub(server).Info(ChatServiceInfoRequest(), timeout=30)
    assert (info.model.name, info.max_model_len) == (server.model, 8192)
    health = health_pb2_grpc.HealthStub(grpc.insecure_channel(grpc_address(server)))
    asked = health_pb2.HealthCheckRequest(service="chiasm.v1.ChatService")
    eventually(lambda: health.Check(asked, 30).status == health_pb2.HealthCheckResponse.SERVING)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1.2, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 0, "n": 2},
        {"logit_bias": {300: 8}, "frequency_penalty": 1, "repetition_penalty": 1.3},
        {"logit_bias": {2044: 100}, "skip_special_tokens": False},
        {
            "logit_bias": {300: 100},
            "stop": ["b"],
            "min_tokens": 2,
            "include_stop_str_in_output": True,
        },
    ],
    ids=str,
)
def test_answers_are_those_of_rest(server, fields):
    rest = ask(server, [user(FILE, "Hi")], **fields)
    *responses, last = chat_stub(server).Chat(request(FILE, "Hi", top_logprobs=5, **fields))
    for choice in rest.choices:
        own = [response for response in responses if response.index == choice.index]
        assert "".join(response.text for response in own) == choice.message.content
        assert [i for response in own for i in response.token_ids] == choice.token_ids
        tops = [list(found.top_ids) for response in own for found in response.logprobs]
        assert tops == [[top.id for top in entry.top_logprobs] for entry in choice.logprobs.content]
        assert [r.finish_reason for r in own] == [""] * (len(own) - 1) + [choice.finish_reason]
    usage = last.usage
    assert (usage.prompt_tokens, usage.image_tokens) == (rest.usage.prompt_tokens, 256)
    assert usage.completion_tokens == rest.usage.completion_tokens
    assert usage.cached_tokens == usage.prompt_tokens - 1


@pytest.mark.parametrize(
    "parts, fields",
    [
        (["Hi"], {"model": "other"}),
        (["Hi"], {"temperature": 3}),
        (["Hi"], {"logit_bias": {5000: 1}}),
        (["Hi"], {"tool_choice": "required"}),
        ([FILE, b"junk"], {}),
        ([file_of(picture(1), "JPEG")[:3000]], {}),
        ([b"x"] * 257, {}),
        ([words(0, 9000)], {}),
    ],
    ids=["model", "range", "id", "tools", "header", "pixels", "count", "length"],
)
def test_errors_are_those_of_rest(server, parts, fields):
    rest = server.http.post("/v1/chat/completions", json={"messages": [user(*parts)], **fields})
    with pytest.raises(grpc.RpcError) as caught:
        list(chat_stub(server).Chat(request(*parts, **fields)))
    error, trailers = rest.json()["error"], dict(caught.value.trailing_metadata())
    assert (caught.value.code().name, caught.value.details()) == (
        STATUS[rest.status_code],
        error["message"],
    )
    assert trailers["chiasm-error-code"] == error["code"]
    assert trailers.get("chiasm-error-param") == error["param"]


def test_a_schema_and_a_regex(server):
    def text(**fields):
        return "".join(r.text for r in chat_stub(server).Chat(request("Hi", **fields)))

    assert text(json_schema='{"enum": [[1]]}') == "[1]"
    assert text(regex="yes|no") in ("yes", "no")
    with pytest.raises(grpc.RpcError, match="json_schema is not valid JSON"):
        text(json_schema="{")


def test_a_deadline_and_a_cancellation_reach_the_engine(server):
    with pytest.raises(grpc.RpcError) as caught:
        list(chat_stub(server).Chat(request("Hi", max_tokens=8000), timeout=0.5))
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: not server.load().running, timeout_s=5)
    call = chat_stub(server).Chat(request("Hi", max_tokens=8000))
    next(call)
    assert server.load().running == 1
    call.cancel()
    eventually(lambda: not server.load().running, timeout_s=5)
    assert "Traceback" not in server.log


def test_tools_and_draining(server, tiny, tmp_path):
    (template := tmp_path / "tools.jinja").write_text(TOOLS_TEMPLATE)
    tool = {"name": "f", "parameters": json.dumps({"const": {"a": 1}})}
    with gateway_beside(server, tiny, f"--chat-template={template}") as gateway:
        stub = chat_stub(gateway)
        responses = list(stub.Chat(request("Hi", tools=[tool], tool_choice="f", max_tokens=99)))
        pieces = [piece for response in responses for piece in response.tool_calls]
        assert (pieces[0].name, responses[-2].finish_reason) == ("f", "tool_calls")
        assert "".join(piece.arguments for piece in pieces) == '{"a": 1}'

        call = stub.Chat(request("Hi", max_tokens=200))
        next(call)
        gateway.popen.send_signal(signal.SIGTERM)
        assert list(call)[-1].usage.completion_tokens == 200
        assert gateway.popen.wait(30) == 0


def test_the_port_follows_the_http_port(tiny):
    with listen("127.0.0.1", port := free_port() + 1):
        log = failure_of("chiasm_gateway", tiny, f"--port={port - 1}")
    assert f"127.0.0.1:{port}" in log and "--grpc-port" in log
