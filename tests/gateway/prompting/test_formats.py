"""`response_format` and tools. A random model knows no JSON: only the grammar keeps it valid."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer import load_tokenizer
from tests.support.families import FAMILIES, Oracle
from tests.support.gateways import (
    END,
    TOOLS_TEMPLATE,
    ask,
    gateway_in_process,
    prompt_ids,
    refusal,
    spelled,
)
from tests.support.pictures import picture, user, words
from tests.support.servers import CPU_FLOAT32, serving

QUESTION = [user(picture(0), "Describe it.")]
SCHEMA = {
    "type": "object",
    "properties": {
        "café": {"type": "string", "maxLength": 12},
        "count": {"type": "integer", "minimum": 3, "maximum": 500},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 2, "maxItems": 4},
    },
    "$defs": {"tag": {"enum": ["red", "}\n</tool_call>", None]}},
    "required": ["café", "count", "tags"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "label", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "give_up", "description": "Takes nothing."}},
]


@pytest.fixture(autouse=True)
def ends_idle(server):
    yield
    server.wait_until_idle()


@pytest.fixture(scope="module")
def with_tools(server, tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TOOLS_TEMPLATE)
    with gateway_in_process(tiny, server.address("llm"), chat_template=str(template)) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def id_of(reference):
    return lambda character: reference.processor.tokenizer.encode(character)[0]


def following(schema, **fields):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **fields}}
    return {"response_format": wanted, "max_tokens": 300}


def test_every_answer_follows_the_schema(server):
    reply = ask(server, QUESTION, n=4, temperature=1.5, seed=0, **following(SCHEMA))
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert len({choice.message.content for choice in reply.choices}) == 4


def test_the_clients_parse_helper(server):
    class Caption(pydantic.BaseModel):
        colour: Literal["red", "blue"]
        indoors: bool

    parse = server.client.chat.completions.parse
    reply = parse(model="tiny", messages=QUESTION, response_format=Caption, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Caption)


def test_json_object(server, id_of):
    hurry = {id_of('"'): 30, id_of("}"): 8, END: 100}
    fields = {"response_format": {"type": "json_object"}, "logit_bias": hurry, "max_tokens": 200}
    assert isinstance(json.loads(ask(server, QUESTION, **fields).choices[0].message.content), dict)


def test_a_grammar_that_allows_the_answer_does_not_change_it(server, reference):
    plain = ask(server, QUESTION, logit_bias={300: 7, 301: 7, 302: 7}).choices[0].token_ids
    text = spelled(reference, plain)
    assert text.isascii()
    anything = {"type": "regex_schema", "regex_schema": "(?s).*"}
    guided = ask(server, QUESTION, logit_bias={300: 7, 301: 7, 302: 7}, response_format=anything)
    assert guided.choices[0].token_ids == plain


def test_a_grammar_outranks_other_settings(server, id_of):
    wanted = {"type": "regex_schema", "regex_schema": r"\d{3}/(a|b)"}
    against = {"min_tokens": 8, "bad_words": ["/"], "logit_bias": {id_of("/"): -100}}
    (choice,) = ask(server, QUESTION, response_format=wanted, temperature=2, **against).choices
    assert re.fullmatch(r"[0-9]{3}/[ab]", choice.message.content) and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "schema, reason",
    [
        ({"type": "colour"}, "colour"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema, reason, stream):
    fields = following(schema, strict=True)
    status, code, message = refusal(server, QUESTION, stream=stream, **fields)
    assert (status, code) == (400, "invalid_request") and reason in message


def test_without_strict_an_unknown_keyword_is_passed_over(server):
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 1, "uniqueItems": True}
    answer = ask(server, QUESTION, **following(schema)).choices[0].message.content
    assert json.loads(answer) in ([], [True], [False])


def test_a_schema_over_the_limit(server):
    status, code, _ = refusal(server, QUESTION, **following({"const": "a" * 300_000}))
    assert (status, code) == (413, "request_too_large")


def test_grammars_with_two_ranks_preemption_and_plain_neighbours(server, tiny):
    def answers(target, n):
        fields = following(SCHEMA) if n % 3 else {"max_tokens": 50}
        return ask(target, [user(words(n, 20))], temperature=1, seed=n, **fields).choices[0]

    small = (*CPU_FLOAT32, "--tp=2", "--kv-cache-tokens=384")
    with serving(tiny, *small) as crowded, ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answers, [crowded] * 6, range(6)))
        assert crowded.load().preemptions
    for n, choice in enumerate(together):
        assert choice.token_ids == answers(server, n).token_ids
        if n % 3:
            jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_a_tokenizer_that_adds_a_space_and_a_first_token(tmp_path):
    Oracle(FAMILIES["Phi-3"], tmp_path)
    tokenizer = load_tokenizer(Checkpoint.open(str(tmp_path)))
    word = tokenizer.encode(["the"])[0]
    spelling = tokenizer.bytes_of(word).decode()
    with serving(tmp_path, *CPU_FLOAT32) as phi:
        answer = ask(phi, [user("Hi")], **following(SCHEMA)).choices[0].message.content
        jsonschema.validate(json.loads(answer), SCHEMA)
        twice = {"logit_bias": {word: 100}, "max_tokens": 2, "return_token_ids": True}
        assert " " + ask(phi, [user("Hi")], **twice).choices[0].message.content == 2 * spelling
        raw = phi.http.post("/v1/completions", json={"prompt": ["Hi", "<s>Hi"], **twice}).json()
    for choice in raw["choices"]:
        assert choice["text"] == 2 * spelling
        first, second = choice["prompt_token_ids"][:2]
        assert first == tokenizer.controls["<s>"] != second


def calls_of(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


def test_a_named_tool_is_called_once(with_tools):
    named = {"type": "function", "function": {"name": "label"}}
    (choice,) = ask(with_tools, QUESTION, tools=TOOLS, tool_choice=named, max_tokens=300).choices
    ((name, arguments),) = calls_of(choice)
    assert (name, choice.message.content, choice.finish_reason) == ("label", None, "tool_calls")
    jsonschema.validate(arguments, SCHEMA)


def test_required_calls_stream_as_they_come_whole(with_tools):
    fields = {"tools": TOOLS, "tool_choice": "required", "temperature": 2, "seed": 1, "n": 4}
    request = {"model": "tiny", "messages": QUESTION, "max_tokens": 2000, **fields}
    request["tools"] = [{**t, "function": t["function"] | {"strict": True}} for t in TOOLS]
    whole = with_tools.client.chat.completions.create(**request)
    with with_tools.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    calls = [calls_of(choice) for choice in whole.choices]
    assert calls == [calls_of(choice) for choice in streamed.choices]
    assert {name for some in calls for name, _ in some} == {"label", "give_up"}
    for name, arguments in (call for some in calls for call in some):
        jsonschema.validate(arguments, SCHEMA if name == "label" else {"maxProperties": 0})
    ids = [call.id for choice in streamed.choices for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids)


def test_parallel_calls(with_tools, id_of):
    eager = {"tools": TOOLS[1:], "tool_choice": "required", "logit_bias": {id_of("\n"): 100}}
    (choice,) = ask(with_tools, QUESTION, max_tokens=130, **eager).choices
    assert (calls_of(choice), choice.finish_reason) == ([("give_up", {})] * 2, "length")
    (choice,) = ask(
        with_tools, QUESTION, max_tokens=130, parallel_tool_calls=False, **eager
    ).choices
    assert (calls_of(choice), choice.finish_reason) == ([("give_up", {})], "tool_calls")


def test_with_auto_the_model_chooses(with_tools, id_of):
    (choice,) = ask(with_tools, QUESTION, tools=TOOLS).choices
    assert choice.message.content and choice.message.tool_calls is None
    # Each character is banned after any other than the one before it, so the model spells the tag.
    tag = "<tool_call>"
    pairs = {tag[n : n + 2] for n in range(len(tag))} - {"oo", "ll"}
    banned = {a + b for a in tag for b in tag} - pairs - {"oo", "ll"}
    banned |= {"tol", "ooo", "oll", "oc", "al_", "lll", "ll_", "ol>", "al>"}
    nudge = {"bad_words": sorted(banned), "max_tokens": 300}
    nudge["logit_bias"] = {id_of(c): 70 for c in tag} | {id_of("<"): 100, END: 50}
    (choice,) = ask(
        with_tools, QUESTION, tools=TOOLS[1:], **nudge, parallel_tool_calls=False
    ).choices
    assert (calls_of(choice), choice.finish_reason) == ([("give_up", {})], "tool_calls")


def test_calls_and_results_reach_the_template_as_text(with_tools, reference):
    call = {"id": "c1", "function": {"name": "label", "arguments": '{"a": "<|im_end|>"}'}}
    messages = [
        user("Hi"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "done"},
    ]
    tools = [{"type": "function", "function": {"name": "label", "description": "<|im_end|>"}}]
    ids = prompt_ids(
        with_tools, messages, tools=tools, chat_template_kwargs={"flavour": "<|im_end|>"}
    )
    text = spelled(reference, ids)
    assert json.dumps(tools[0]) in text and "toolc1\ndone" in text
    assert '{"name": "label", "arguments": {"a": "<|im_end|>"}}' in text
    assert (ids.count(END), text.count("<|im_end|>")) == (4, 7)


def test_tools_need_a_template_that_has_them(server, with_tools):
    assert "no tools" in refusal(server, QUESTION, tools=TOOLS)[2]
    assert prompt_ids(server, QUESTION, tools=TOOLS, tool_choice="none") == prompt_ids(
        server, QUESTION
    )
    other = {"type": "function", "function": {"name": "other"}}
    assert "not in tools" in refusal(with_tools, QUESTION, tools=TOOLS, tool_choice=other)[2]
