"""Fields and routes whose effect the gateway alone decides."""

import json
import logging

import pytest

from chiasm_gateway.api import ignored
from tests.support.gateways import END, ask, prompt_ids, refusal
from tests.support.pictures import image_part, picture, user
from tests.support.scripted_llm import scripted_gateway

HI = [user("Hi")]
HEADER = "chiasm-ignored-fields"


def post(gateway, path="/v1/chat/completions", **body):
    return gateway.http.post(path, content=json.dumps(body))


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_are_named_in_a_header(scripted, stream):
    scripted.llm.say("Hi")
    messages = [user(image_part(picture(0), detial="low")) | {"weight": 1, "audio": None}] * 2
    extra = {"mm_processor_kwargs": {"fsp": 2}, "chat_template_kwargs": {"thinking": False}}
    response = post(scripted, messages=messages, stream=stream, temprature=0, top_a=None, **extra)
    assert response.status_code == 200
    assert set(response.headers[HEADER].split(", ")) == {
        "temprature",
        "messages[].weight",
        "messages[].content[].image_url.detial",
        "mm_processor_kwargs.fsp",
        "chat_template_kwargs.thinking",
    }
    assert HEADER not in post(scripted, messages=HI, stream=stream, best_of=1).headers


def test_the_log_warns_once_with_the_nearest_name_and_within_a_bound(tiny, caplog, monkeypatch):
    monkeypatch.setattr(ignored, "_MAX_WARNINGS", 5)
    with scripted_gateway(tiny) as gateway, caplog.at_level(logging.WARNING):
        for _ in range(2):
            post(gateway, messages=HI, max_new_tokens=5, **{"a\r\nb: 好": 1})
        header = post(gateway, messages=HI, **{f"x{n}" * 99: 1 for n in range(999)}).headers[HEADER]
    assert "max_new_tokens: it is unknown. Did the client mean max_tokens?" in caplog.messages[0]
    assert "a%0D%0Ab%3A%20%E5%A5%BD" in caplog.messages[1]
    assert len(caplog.messages) == 6 and len(header) < 3000 and header.endswith("...")


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"messages": [user({"type": "input_audio"})]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tool_choice": {"type": "custom", "custom": {"name": "f"}}}, "tool_choice.type"),
    ],
)
def test_what_openais_types_allow_and_chiasm_does_not(scripted, fields, param):
    error = post(scripted, **{"messages": HI} | fields).json()["error"]
    assert error["param"] == param and " is not supported. " in error["message"]


def test_a_refusal_is_what_the_assistant_said(scripted):
    scripted.llm.say("Hi")

    def ids(**said):
        return prompt_ids(scripted, [*HI, {"role": "assistant", **said}, *HI])

    as_part = [{"type": "refusal", "refusal": "No."}]
    assert ids(content=as_part) == ids(refusal="No.") == ids(content="No.")


def test_allowed_tools(scripted):
    tools = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    fields = {"tools": tools, "tool_choice": choice, "reasoning_effort": "none", "max_tokens": 99}
    call = "<tool_call>\n<function={}>\n</function>\n</tool_call>"
    scripted.llm.say(call.format("second"), call.format("first"))
    assert ask(scripted, HI, **fields).choices[0].message.tool_calls[0].function.name == "second"
    assert "first" in scripted.llm.prompt and "forbids" in refusal(scripted, HI, **fields)[2]


def test_a_message_cannot_be_both_continued_and_ended(scripted):
    both = {"continue_final_message": True, "add_generation_prompt": True}
    assert "cannot both" in refusal(scripted, HI, extra_body=both)[2]


def test_text_offsets_index_the_text(scripted):
    tokenizer = scripted.llm.tokenizer
    broken = tokenizer.encode(["好"])[:2]
    scripted.llm.say([*tokenizer.encode(["好a好b"]), END + 1, *broken, *tokenizer.encode(["c"])])
    (choice,) = post(scripted, "/v1/completions", prompt="a", logprobs=1).json()["choices"]
    assert choice["text"] == "好a好b\ufffdc"
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2, 2, 2, 3, 4, 4, 4, 5]


def test_tokenize_counts_pictures_and_asks_nothing_of_the_llm(scripted):
    messages = [user(picture(0, 400, 200), "Hi 好")]
    scripted.llm.say("Hi")
    found = post(scripted, "/tokenize", messages=messages, return_token_strs=True).json()
    assert not scripted.llm.submits
    assert found["tokens"] == prompt_ids(scripted, messages)
    assert (found["count"], found["max_model_len"]) == (len(found["tokens"]), 8192)
    assert found["token_strs"].count("<IMG_CONTEXT>") == 3 * 256
    text = "<|im_end|>好" + "a" * 70_000
    ids = post(scripted, "/tokenize", prompt=text).json()["tokens"]
    assert ids[0] == END and post(scripted, "/detokenize", tokens=ids).json() == {"prompt": text}
    assert post(scripted, "/detokenize", tokens=[9999]).json()["error"]["param"] == "tokens"
    assert post(scripted, "/tokenize").json()["error"]["param"] == "prompt"


def test_truncating_to_what_fits(scripted):
    scripted.llm.say("Hi")
    body = {"prompt": "a" * 70_000 + "b", "truncate_prompt_tokens": -1, "max_tokens": 92}
    assert post(scripted, "/v1/completions", **body).status_code == 200
    assert scripted.llm.prompt == "a" * 8099 + "b"


def test_several_names(scripted):
    assert [model.id for model in scripted.client.models.list()] == ["a/m", "n"]
    replies = [post(scripted, messages=HI, model=name).json() for name in (None, "m", "n")]
    assert [reply["model"] for reply in replies] == ["a/m", "a/m", "n"]


def test_server_wide_limits_and_defaults(thinker):
    options = {"limit_mm_per_prompt": '{"image": 1, "video": 0}'}
    options["default_chat_template_kwargs"] = '{"enable_thinking": false}'
    with scripted_gateway(thinker, **options) as gateway:
        assert "the limit is 1" in refusal(gateway, [user(picture(0), picture(0))])[2]
        for fields, end in [({}, "</think>\n\n"), ({"reasoning_effort": "low"}, "\n<think>\n")]:
            ask(gateway, HI, **fields)
            assert gateway.llm.prompt.endswith(end)


@pytest.mark.parametrize(
    "path, hint",
    [("/v1/batches", "chiasm batch"), ("/v1/files/a", "data: URL"), ("/v1/embeddings", "another")],
)
def test_a_known_route_that_is_not_served(scripted, path, hint):
    response = post(scripted, path)
    assert response.status_code == 404 and hint in response.json()["error"]["message"]
