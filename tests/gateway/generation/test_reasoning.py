"""Thinking: parted from the answer, turned off, held to a budget, and free of the format."""

import json
import random

import jsonschema
import pytest

from chiasm.v1.chat_pb2 import ChatRequest
from chiasm_gateway.generation.reasoning import ReasoningParser
from tests.support.gateways import (
    THINKING_TEMPLATE,
    ask,
    chat_stub,
    gateway_in_process,
    refusal,
    spelled,
)
from tests.support.pictures import picture, user
from tests.support.scripted_llm import scripted_gateway
from tests.support.servers import eventually

HI = [user("Hi")]
SCHEMA = {"properties": {"a": {"type": "boolean"}}, "required": ["a"], "type": "object"}
SCHEMA["additionalProperties"] = False
AS_JSON = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}


def reply_to(gateway, messages=HI, **fields):
    return ask(gateway, messages, **{"max_tokens": 200, "ignore_eos": False} | fields)


def parts_of(reply):
    message = reply.choices[0].message
    assert getattr(message, "reasoning", "") == getattr(message, "reasoning_content", "")
    tokens = reply.usage.completion_tokens_details.reasoning_tokens
    return getattr(message, "reasoning_content", ""), message.content, tokens


@pytest.mark.parametrize(
    "start, text, reasoning, answer",
    [
        ("open", "a < b\n\nc\n</think>\n\n\nYes</think>", "a < b\n\nc", "\nYes</think>"),
        ("open", "cut short\n</thi", "cut short\n</thi", ""),
        ("open", "</think>Yes", "", "Yes"),
        ("open", "a</think>\n", "a", ""),
        ("optional", "<think>\nHm\n</think>\n\nYes", "Hm", "Yes"),
        ("optional", "Use <think>, then </think>", "", "Use <think>, then </think>"),
        ("optional", "<thin", "", "<thin"),
    ],
)
def test_any_split_reads_the_same(start, text, reasoning, answer):
    rng = random.Random(0)
    for count in range(len(text)):
        cuts = sorted(rng.sample(range(1, len(text)), count))
        parser = ReasoningParser(start)
        found = [
            parser.push(text[begin:end], last=end is None)
            for begin, end in zip([0, *cuts], [*cuts, None], strict=True)
        ]
        assert tuple(map("".join, zip(*found, strict=True))) == (reasoning, answer)


def test_whole_streamed_and_over_grpc(scripted):
    scripted.llm.say("Hm, 好\n</think>\n\nYes.")
    assert parts_of(reply_to(scripted)) == ("Hm, 好", "Yes.", 8)
    *chunks, last = reply_to(scripted, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "Hm, 好"
    assert "".join(delta.content for delta in deltas) == "Yes."
    assert last.usage.completion_tokens_details.reasoning_tokens == 8
    assert all("usage" in chunk.model_fields_set and chunk.usage is None for chunk in chunks)
    call = ChatRequest(messages=[{"role": "user", "content": [{"text": "Hi"}]}])
    responses = list(chat_stub(scripted).Chat(call))
    assert "".join(response.reasoning_content for response in responses) == "Hm, 好"
    assert "".join(response.text for response in responses) == "Yes."
    assert responses[-1].usage.reasoning_tokens == 8


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"thinking_token_budget": 0},
        {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
    ],
)
def test_thinking_is_turned_off_in_the_prompt(scripted, fields):
    scripted.llm.say("<think> is a tag.")
    assert parts_of(reply_to(scripted, **fields)) == ("", "<think> is a tag.", 0)
    assert scripted.llm.prompt.endswith("assistant\n<think>\n\n</think>\n\n")


def test_a_format_binds_only_the_answer(scripted):
    scripted.llm.say('No JSON <tool_call> here\n</think>\n\n{"a": true}')
    reasoning, answer, _ = parts_of(reply_to(scripted, response_format=AS_JSON))
    assert (reasoning, answer) == ("No JSON <tool_call> here", '{"a": true}')
    for script in ("Hm</think>\n\nYes", "Hm, and no answer"):
        scripted.llm.say(script)
        assert "grammar forbids" in refusal(scripted, HI, response_format=AS_JSON, max_tokens=99)[2]


def test_a_budget_closes_the_thinking(scripted):
    scripted.llm.say("abcdefgh" * 99, '{"a": false}')
    scripted.llm.hold = 7
    with reply_to(
        scripted, thinking_token_budget=3, response_format=AS_JSON, stream=True
    ) as chunks:
        assert next(iter(chunks)).choices[0].delta.reasoning == "abc"
        eventually(lambda: len(scripted.llm.submits) == 2 and scripted.llm.cancelled)
    assert scripted.llm.prompt.endswith("<think>\nabc</think>\n\n")
    assert scripted.llm.submits[1].max_tokens == 200 - 6

    scripted.llm.say("abcdefgh", "Yes")
    reply = reply_to(scripted, thinking_token_budget=3)
    assert parts_of(reply) == ("abc", "Yes", 3)
    (choice,) = reply.choices
    assert scripted.llm.tokenizer.decode(choice.token_ids) == "abc</think>\n\nYes<|im_end|>"
    assert len(choice.logprobs.content) == len(choice.token_ids) == reply.usage.completion_tokens


def test_a_budget_that_is_not_reached_or_that_leaves_no_room(scripted):
    scripted.llm.say("ab</think>\n\nA long answer")
    assert parts_of(reply_to(scripted, thinking_token_budget=3)) == ("ab", "A long answer", 2)
    assert len(scripted.llm.submits) == 1
    scripted.llm.say("abcdefgh")
    reply = reply_to(scripted, thinking_token_budget=3, max_tokens=4)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "length")


def test_without_a_parser_the_thinking_stays_in_the_content(thinker):
    with scripted_gateway(thinker) as gateway:
        gateway.llm.say("Hm</think>\n\nYes")
        assert parts_of(reply_to(gateway)) == ("", "Hm</think>\n\nYes", 0)
        body = {"messages": HI, "thinking_token_budget": 1}
        response = gateway.http.post("/v1/chat/completions", json=body)
        assert response.headers["chiasm-ignored-fields"] == "thinking_token_budget"


def test_a_model_that_opens_its_thinking_itself(thinker, tmp_path):
    (template := tmp_path / "t.jinja").write_text(THINKING_TEMPLATE.replace("'<think>\\n'", "''"))
    tools = [{"type": "function", "function": {"name": "f"}}]
    with scripted_gateway(
        thinker, chat_template=str(template), reasoning_parser="qwen3"
    ) as gateway:
        gateway.llm.say('<think>\nHm\n</think>\n\n{"a": true}', '{"a": true}')
        assert parts_of(reply_to(gateway, response_format=AS_JSON)) == ("Hm", '{"a": true}', 4)
        assert parts_of(reply_to(gateway, response_format=AS_JSON)) == ("", '{"a": true}', 0)
        gateway.llm.say("<think>No <tool_call> needed</think>\n\nYes")
        assert parts_of(reply_to(gateway, tools=tools))[:2] == ("No <tool_call> needed", "Yes")


def test_on_the_real_engine_with_tags_of_several_tokens(server, tiny, reference, tmp_path):
    (template := tmp_path / "t.jinja").write_text(THINKING_TEMPLATE)
    options = {"chat_template": str(template), "reasoning_parser": "qwen3"}
    question = [user(picture(0), "Hi")]
    with gateway_in_process(tiny, server.address("llm"), **options) as gateway:
        free = reply_to(gateway, question, max_tokens=10, response_format=AS_JSON)
        reply = reply_to(gateway, question, thinking_token_budget=10, response_format=AS_JSON, n=2)
        tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
        forced = {"tools": tools, "tool_choice": tools[0], "thinking_token_budget": 2}
        (call,) = reply_to(gateway, question, **forced).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    for choice in reply.choices:
        assert choice.token_ids[:10] == free.choices[0].token_ids
        assert spelled(reference, choice.token_ids[10:]).startswith("</think>\n\n{")
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 20
    server.wait_until_idle()
