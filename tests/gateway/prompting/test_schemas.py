"""Schemas and other formats as grammars, tried on llguidance itself."""

import datetime
import json
import random

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from chiasm.core.errors import ChiasmError
from chiasm_gateway.prompting.conversation import JsonFormat
from chiasm_gateway.prompting.grammars import build_grammar
from tests.support.gateways import ask, refusal, sampled_text
from tests.support.pictures import user

BYTES = LLTokenizer("byte")


def allows(schema, value, strict=False):
    matcher = LLMatcher(BYTES, build_grammar(JsonFormat(schema, strict)).source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


@pytest.mark.parametrize("pattern", [r"^(?!0)\d+$", r"\bcat\b", r"(?<=a)b", r"(a)\1"])
def test_a_pattern_that_no_automaton_can_check(pattern):
    schema = {"properties": {"pattern": {"items": {"pattern": pattern, "maxLength": 1}}}}
    assert allows(schema, {"pattern": ["x"]}) and not allows(schema, {"pattern": ["xx"]})
    with pytest.raises(ChiasmError) as caught:
        allows(schema, {}, strict=True)
    assert pattern in caught.value.message and caught.value.param == "response_format"


def test_a_null_keyword_is_one_that_is_not_set():
    properties = {"a": {"type": "array", "items": None, "enum": None}, "b": {"const": None}}
    schema = {"properties": properties, "required": None}
    assert allows(schema, {"a": [1], "b": None}, strict=True)
    assert not allows(schema, {"a": 1}) and not allows(schema, {"b": 1})


def test_patterns_and_data_that_only_look_so():
    schema = {"type": "string", "pattern": r"^[(?=]\\b\(?=$"}
    assert allows(schema, "?\\b=", strict=True) and not allows(schema, "x")
    data = {"pattern": r"\b", "format": "date"}
    assert allows({"const": data}, data, strict=True)


@pytest.mark.parametrize(
    "kind", [datetime.datetime, datetime.date, datetime.time, datetime.timedelta]
)
def test_pydantic_parses_whatever_is_sampled(kind):
    adapter, rng = pydantic.TypeAdapter(kind), random.Random(0)
    grammar = build_grammar(JsonFormat(adapter.json_schema(), True)).source
    assert len({adapter.validate_json(sampled_text(grammar, rng)) for _ in range(60)}) > 50


def test_the_edges_of_dates_and_times():
    schema = {"type": "string", "format": "date-time", "pattern": "Z$"}
    for day in ("2024-02-29", "2000-02-29", "0001-01-31", "2023-12-31"):
        assert allows(schema, f"{day}T23:59:59.5Z")
    for day in ("2023-02-29", "1900-02-29", "0000-01-01", "2023-04-31"):
        assert not allows(schema, f"{day}T00:00:00Z")
    assert not allows(schema, "2016-12-31T23:59:60Z")
    assert not allows(schema, "2016-12-31T23:59:59+01:00")


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    "name, value, good",
    [
        ("json", {"type": "integer"}, "12"),
        ("json", '{"type": "integer"}', "12"),
        ("regex", "a/[0-9]", "a/1"),
        ("choice", ["yes", 'é "no"'], 'é "no"'),
        ("grammar", 'start: answer "!"\nanswer: "é" | "b"', "é!"),
        ("grammar", 'root ::= word "!"\nword ::= [a-b]+', "ab!"),
    ],
)
def test_vllms_fields(scripted, old, name, value, good):
    fields = {f"guided_{name}": value} if old else {"structured_outputs": {name: value}}
    scripted.llm.say(f"Hm</think>\n\n{good}", "Hm</think>\n\nother")
    assert ask(scripted, [user("Hi")], max_tokens=99, **fields).choices[0].message.content == good
    assert "forbids" in refusal(scripted, [user("Hi")], max_tokens=99, extra_body=fields)[2]


def test_two_formats_at_once(scripted):
    fields = {"guided_regex": "a", "response_format": {"type": "json_object"}}
    assert "cannot both" in refusal(scripted, [user("Hi")], extra_body=fields)[2]
