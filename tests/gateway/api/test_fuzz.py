"""Seeded nonsense gets a whole answer, or a 4xx that names what is wrong.

The gateway here downloads nothing, so no generated URL is ever resolved or fetched.
"""

import json
import logging
import random
import re

import grpc
import hypothesis
import jsonschema
import pytest
import schemathesis
from google.protobuf.message import DecodeError

from chiasm.core.errors import HTTP_STATUS
from chiasm.v1.chat_pb2 import ChatRequest, ChatResponse
from tests.support.gateways import TOOLS_TEMPLATE, gateway_in_process, grpc_address, refusal
from tests.support.pictures import file_of, image_part, picture, user

FILE = file_of(picture(0, 8, 8))
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "a+"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
COMMON = {
    "n": 1,
    "seed": 1,
    "stop": ["a"],
    "top_k": 2,
    "min_tokens": 0,
    "logit_bias": {"5": 1},
    "bad_words": ["a"],
    "stop_token_ids": [5],
    "prompt_logprobs": 1,
    "allowed_token_ids": [5, 64, 90],
    "repetition_detection": {"max_pattern_size": 2, "min_count": 9},
    "repetition_penalty": 1.1,
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "stream": True,
}
BODIES = {
    "/v1/chat/completions": COMMON
    | {
        "messages": [
            user(image_part(FILE, detail="low", pages="1", dpi=72), "Hi"),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "chat_template_kwargs": {"flavour": "a"},
    },
    "/v1/completions": COMMON
    | {
        "prompt": [[1, 2], "Hi"],
        "echo": True,
        "response_format": {"type": "regex_schema", "regex_schema": "a+"},
    },
}
NESTED = json.loads("[" * 600 + "]" * 600)
ODD = [
    *(
        None,
        True,
        0,
        -1,
        2**31,
        2**64,
        10**400,
        1e-320,
        1e308,
        float("nan"),
        "",
        " ",
        "\0",
        "\ud800",
    ),
    *(
        "<IMAGE_TOKEN>",
        "<IMG_CONTEXT>",
        "data:",
        "data:;base64,",
        "file:",
        "/",
        "\\",
        "(a{999}){999}",
    ),
    *("é" * 300, [], [[]], [None], {}, {"": {}}, {"\ud800": 1}, {"$ref": "#"}, NESTED),
]


CHAT = BODIES["/v1/chat/completions"]
BODIES |= {
    "/tokenize": {name: CHAT[name] for name in ("messages", "tools", "chat_template_kwargs")},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Hi"}],
        "messages": [
            user({"type": "tool_use", "id": "1", "name": "f", "input": {}}) | {"role": "assistant"},
            user({"type": "tool_result", "tool_use_id": "1", "content": "2"}),
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
}
# What marks a whole reply of each route.
ENDINGS = {
    "/v1/chat/completions": r'"finish_reason":"(stop|length)"',
    "/v1/completions": r'"finish_reason":"(stop|length)"',
    "/v1/responses": r'"status":"(completed|incomplete)"',
    "/v1/messages": r'"stop_reason":"(end_turn|max_tokens)"',
    "/tokenize": r'"count":[1-9]',
}
# Errors about these fields may be found after parsing, and are then named by the shared path.
NAMED_AS = {"input": "messages", "system": "messages", "chat_template_kwargs": "messages"}
NAMED_AS |= {"tools": "messages", "text": "response_format"}


@pytest.fixture(scope="module")
def target(server, tiny, tmp_path_factory):
    (template := tmp_path_factory.mktemp("fuzz") / "tools.jinja").write_text(TOOLS_TEMPLATE)
    options = {"image_urls": False, "chat_template": str(template)}
    with gateway_in_process(tiny, server.address("llm"), **options) as gateway:
        named = {"type": "image_url", "image_url": f"{gateway.url}/livez"}
        assert "downloads no files" in refusal(gateway, [user(named)])[2]
        yield gateway
    server.wait_until_idle()
    assert server.healthy() and "Restarting" not in server.log


@pytest.fixture(autouse=True)
def logs_no_error(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


def places(value, field=None):
    """Each (container, key) in a JSON value, with the top-level field that it lies in."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key, field or key
        yield from places(value[key], field or key)


def error_in(response, path):
    """None for a whole answer. Anything but that or a client's error fails the test."""
    if response.status_code == 200:
        assert re.search(ENDINGS[path], response.text) and '"error":{' not in response.text
        return None
    error = response.json()["error"]
    assert response.status_code == HTTP_STATUS[error["code"]] < 429, error
    return error


def validator_of(gateway, path):
    """Of the route's body, by the gateway's own OpenAPI document."""
    document = gateway.http.get("/openapi.json").json()
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


@pytest.mark.parametrize("path", BODIES)
def test_an_odd_value_is_answered_or_its_field_is_named(target, path):
    rng, validator, refused = random.Random(0), validator_of(target, path), 0
    assert validator.is_valid(BODIES[path])
    assert not error_in(target.http.post(path, json=BODIES[path] | {"max_tokens": 2}), path)
    for _ in range(tries := 100):
        body = json.loads(json.dumps(BODIES[path]))
        container, key, field = rng.choice(list(places(body)))
        container[key] = odd = rng.choice(ODD)
        content = json.dumps(body | {"max_tokens": 2})
        case = (field, key, repr(odd)[:50])
        if not (error := error_in(target.http.post(path, content=content), path)):
            # A null stands for the default, and no other value escapes the documented types.
            assert odd is None or validator.is_valid(body), case
        elif error["param"]:
            named = re.match(r"\w+", error["param"])[0]
            assert named in (field, NAMED_AS.get(field)), (case, error)
        else:
            causes = "Image 1: |The output format cannot|The request (is nested|holds a lone)"
            assert re.match(causes, error["message"]), (case, error)
        refused += error is not None
    assert tries / 3 < refused < tries


def damaged(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.choice([0, 1, 2, 9999]) :]


def test_damaged_json(target):
    rng, path = random.Random(0), "/v1/completions"
    whole = json.dumps(BODIES[path]).encode()
    for content in [b"", b"\xff\xfe", *(damaged(whole, rng) for _ in range(60))]:
        error = error_in(target.http.post(path, content=content), path)
        try:
            json.loads(content)
            assert not error or "valid JSON" not in error["message"]
        except ValueError:
            assert error["message"].startswith("The body is not valid JSON")
    assert "too deeply" in error_in(target.http.post(path, content=b"[" * 99999), path)["message"]


def test_damaged_grpc_messages(target):
    content = [{"image": {"data": FILE}}, {"image": {"url": "data:;base64,AA"}}, {"text": "Hi"}]
    rng, outcomes = random.Random(0), set()
    call = grpc.insecure_channel(grpc_address(target)).unary_stream("/chiasm.v1.ChatService/Chat")
    for n in range(90):
        messages = [{"role": "user", "content": content[n % 3 :: 2]}]
        tools = [{"name": "f", "parameters": json.dumps(SCHEMA)}]
        whole = ChatRequest(messages=messages, tools=tools, temperature=1, regex="a+", stop=["a"])
        # The last value of a field wins, so every answer is short.
        data = (
            damaged(whole.SerializeToString(), rng) + ChatRequest(max_tokens=1).SerializeToString()
        )
        try:
            is_corrupt = not ChatRequest.FromString(data)
        except DecodeError:
            is_corrupt = True
        try:
            *_, answer, last = map(ChatResponse.FromString, call(data, timeout=120))
            assert answer.finish_reason and last.usage.completion_tokens and not is_corrupt
            outcomes.add("answered")
        except grpc.RpcError as error:
            assert HTTP_STATUS[dict(error.trailing_metadata())["chiasm-error-code"]] < 429
            assert error.details().startswith("The request is corrupt") == is_corrupt
            outcomes.add("corrupt" if is_corrupt else "refused")
    assert outcomes == {"answered", "corrupt", "refused"}


CHAIN = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}, {}]} for n in range(3000)}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/d0", "$defs": CHAIN | {"d3000": {}}},
        json.loads('{"items":' * 200 + "{}" + "}" * 200),
        {"type": "string", "pattern": "(" * 5000 + ")" * 5000},
        {"type": "number", "multipleOf": 1e-300, "maximum": 1e300},
    ],
    ids=["references", "nesting", "pattern", "number"],
)
def test_a_grammar_that_is_too_deep_or_too_large_is_refused(target, schema):
    wanted, path = {"type": "json_schema", "json_schema": {"schema": schema}}, "/v1/completions"
    response = target.http.post(
        path, json={"prompt": "a", "max_tokens": 4, "response_format": wanted}
    )
    assert error_in(response, path)["message"].startswith("The output format cannot be followed")


def test_a_huge_length_costs_nothing_until_it_is_reached(target):
    schema = {"type": "string", "minLength": 10**9}
    reply = target.http.post("/v1/completions", json={"prompt": "a", "guided_json": schema}).json()
    assert [(c["text"][0], c["finish_reason"]) for c in reply["choices"]] == [('"', "length")]


def test_every_route_by_its_openapi_description(target):
    api = schemathesis.openapi.from_url(f"{target.url}/openapi.json")
    for operation in (found.ok() for found in api.get_all_operations()):

        @hypothesis.given(operation.as_strategy())
        @hypothesis.settings(
            max_examples=5,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        def one(case):
            if isinstance(case.body, dict):
                short = dict.fromkeys(
                    ("max_tokens", "max_completion_tokens", "max_output_tokens"), 2
                )
                case.body |= short | {"model": None}
            response = case.call(timeout=120)
            if response.status_code != 200:
                error = response.json()["error"]
                assert response.status_code == HTTP_STATUS[error["code"]] < 429
                # The document cannot say that ids lie in the vocabulary, and the like.
                assert (
                    error["param"]
                    or error["code"] == "invalid_image"
                    or "format" in error["message"]
                )

        one()
