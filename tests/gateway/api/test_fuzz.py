"""Seeded nonsense gets an answer or a 4xx: never a 500, never a hang.

The gateway here downloads nothing, so no generated URL is ever resolved or fetched.
"""

import copy
import json
import random

import grpc
import hypothesis
import pytest
import schemathesis

from chiasm.v1.chat_pb2 import ChatRequest
from tests.support.gateways import TOOLS_TEMPLATE, gateway_beside, grpc_address, refusal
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
    "repetition_penalty": 1.1,
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "stream": True,
}
BODIES = {
    "/v1/chat/completions": COMMON
    | {
        "messages": [
            user(image_part(FILE, detail="low"), "Hi"),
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


@pytest.fixture(scope="module")
def target(server, tiny, tmp_path_factory):
    (template := tmp_path_factory.mktemp("fuzz") / "tools.jinja").write_text(TOOLS_TEMPLATE)
    with gateway_beside(server, tiny, "--no-image-urls", f"--chat-template={template}") as gateway:
        named = {"type": "image_url", "image_url": f"{gateway.url}/livez"}
        assert "downloads no images" in refusal(gateway, [user(named)])[2]
        yield gateway
        assert "Traceback" not in gateway.log
    server.wait_until_idle()
    assert server.healthy() and "Restarting" not in server.log


def places(value):
    """Each (container, key) in a JSON value."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def check(response, body):
    assert response.status_code in (200, 400, 404, 413), (response.text, body[:2000])
    assert '"server_error"' not in response.text, (response.text, body[:2000])


@pytest.mark.parametrize("path", BODIES)
def test_odd_values_in_any_place(target, path):
    rng, statuses = random.Random(0), set()
    for _ in range(200):
        body = copy.deepcopy(BODIES[path])
        container, key = rng.choice(list(places(body)))
        container[key] = rng.choice(ODD)
        content = json.dumps(body | {"max_tokens": 2})
        check(response := target.http.post(path, content=content), content)
        statuses.add(response.status_code)
    assert {200, 400} <= statuses


def damaged(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.choice([0, 1, 2, 9999]) :]


def test_damaged_json(target):
    rng = random.Random(0)
    whole = json.dumps(BODIES["/v1/completions"] | {"stop_token_ids": [5], "n": 1}).encode()
    for content in [b"", b"[" * 99999, b"\xff\xfe", *(damaged(whole, rng) for _ in range(100))]:
        check(target.http.post("/v1/completions", content=content), content)


def test_damaged_grpc_messages(target):
    content = [{"image": {"data": FILE}}, {"image": {"url": "data:;base64,AA"}}, {"text": "Hi"}]
    rng, codes = random.Random(0), set()
    call = grpc.insecure_channel(grpc_address(target)).unary_stream("/chiasm.v1.ChatService/Chat")
    for n in range(150):
        messages = [{"role": "user", "content": content[n % 3 :: 2]}]
        tools = [{"name": "f", "parameters": json.dumps(SCHEMA)}]
        whole = ChatRequest(messages=messages, tools=tools, temperature=1, regex="a+", stop=["a"])
        # The last value of a field wins, so every answer is short.
        short = ChatRequest(max_tokens=1).SerializeToString()
        try:
            list(call(damaged(whole.SerializeToString(), rng) + short, timeout=120))
            codes.add("OK")
        except grpc.RpcError as error:
            codes.add(error.code().name)
    assert {"OK", "INVALID_ARGUMENT"} <= codes <= {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}


def test_grammars_that_are_deep_or_huge(target):
    chain = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}, {}]} for n in range(3000)}
    for schema in [
        {"$ref": "#/$defs/d0", "$defs": chain | {"d3000": {}}},
        json.loads('{"items":' * 200 + "{}" + "}" * 200),
        {"type": "string", "minLength": 10**9},
        {"type": "string", "pattern": "(" * 5000 + ")" * 5000},
        {"type": "number", "multipleOf": 1e-300, "maximum": 1e300},
    ]:
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        content = json.dumps({"prompt": "a", "max_tokens": 4, "response_format": wanted})
        check(target.http.post("/v1/completions", content=content), content)


def test_every_route_by_its_openapi_description(target):
    api = schemathesis.openapi.from_url(f"{target.url}/openapi.json")
    checks = [schemathesis.checks.not_a_server_error]
    strategies = [
        found.ok().as_strategy(generation_mode=mode)
        for found in api.get_all_operations()
        for mode in schemathesis.GenerationMode
        if found.ok().method == "post" or mode == schemathesis.GenerationMode.POSITIVE
    ]
    for strategy in strategies:

        @hypothesis.given(strategy)
        @hypothesis.settings(
            max_examples=12,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        def one(case):
            if isinstance(case.body, dict):
                case.body |= {"max_tokens": 2, "max_completion_tokens": 2, "model": None}
            case.call_and_validate(checks=checks, timeout=120)

        one()
