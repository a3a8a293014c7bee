"""Tool calls in Qwen3.5's XML form: what the grammar allows, and the JSON that it becomes."""

import itertools
import json
import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from chiasm.core.errors import ChiasmError
from chiasm_gateway.generation.tool_calls import CallParser
from chiasm_gateway.prompting.conversation import Function, ToolChoice
from chiasm_gateway.prompting.grammars import build_grammar
from tests.support.gateways import ask, sampled_text
from tests.support.pictures import user

BYTES = LLTokenizer("byte")


class Point(pydantic.BaseModel):
    x: bool
    next: "Point | None" = None


class Arguments(pydantic.BaseModel):
    text: str = pydantic.Field(min_length=2, max_length=30)
    code: str = pydantic.Field(pattern="^[A-C]{2}[0-9]$")
    colour: Literal["red", "1", "réd"]
    count: int = pydantic.Field(ge=3, le=500)
    flag: bool
    note: Literal["a"] | None
    mixed: Literal["7"] | bool
    point: Point


def grammar_of(parameters, strict=False):
    function = Function(name="f", parameters=parameters, strict=strict)
    return build_grammar(None, [function], ToolChoice("required", parallel=False), "xml")


def call(name="f", **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def allows(grammar, text):
    matcher = LLMatcher(BYTES, grammar.source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def arguments_in(grammar, text, size):
    parser, found = CallParser.of(grammar), ""
    for start in range(0, len(text), size):
        _, deltas = parser.push(text[start : start + size], last=start + size >= len(text))
        found += "".join(delta.arguments for delta in deltas)
    assert parser.complete
    return json.loads(found)


@pytest.mark.parametrize(
    "schema, written, value",
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, 'a "b"\n\n</para\\ 好\n', 'a "b"\n\n</para\\ 好\n'),
        ({"type": "string"}, "</function>\n</tool_call>", "</function>\n</tool_call>"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "example": "x", "readOnly": False, "items": None}, "a\nb", "a\nb"),
        ({"type": "string", "pattern": "b+"}, "abba", "abba"),
        ({"type": "string", "pattern": r"^[\w-.]+\d-[\\w-z]$"}, "a-.1-x", "a-.1-x"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-02-29"),
        ({"type": "string", "format": "email"}, '"a@b.c"', "a@b.c"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "nullable", "nullable"),
        ({"enum": ["1", None]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "integer"}, "-12", -12),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array", "items": {"type": "string"}}, '["a", "b"]', ["a", "b"]),
        ({"description": "Anything."}, '{"a": [1]}', {"a": [1]}),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_value_gets_its_schemas_type(schema, written, value):
    grammar = grammar_of({"properties": {"a": schema, "b": {"type": "integer"}}})
    assert allows(grammar, call(a=written))
    for size in (1, 3, 999):
        assert arguments_in(grammar, call(a=written, b=1), size) == {"a": value, "b": 1}


@pytest.mark.parametrize(
    "text",
    [
        call(),
        call("g", a="xy"),
        call(a="x"),
        call(a="xy", b="one"),
        call(a="xy", c=1),
        call(a="x\n</parameter>\nmore"),
    ],
)
def test_what_the_schema_forbids(text):
    properties = {"a": {"type": "string", "minLength": 2}, "b": {"type": "integer"}}
    grammar = grammar_of({"properties": properties, "required": ["a"]})
    assert allows(grammar, call(a="xy", b=1)) and not allows(grammar, text)


@pytest.mark.parametrize("required", ["", "b", "ca", "abc"])
def test_parameters_come_in_any_order_but_only_once(required):
    properties = {"a": {"type": "string"}, "b": {"type": "integer"}, "c": {}}
    grammar = grammar_of({"properties": properties, "required": list(required)})
    for names in (names for n in range(4) for names in itertools.permutations("abc", n)):
        text = call(**dict.fromkeys(names, 1))
        assert allows(grammar, text) == (set(required) <= set(names))
        assert arguments_in(grammar, text, 3) == {n: "1" if n == "a" else 1 for n in names}
    assert not allows(grammar, call(a=1, b=1, c=1, d=1).replace("=d>", "=b>"))


def test_a_function_with_more_parameters_than_a_rule_has_bits():
    names = [f"p{n}" for n in range(130)]
    grammar = grammar_of({"properties": {name: {} for name in names}, "required": ["p63", "p129"]})
    assert allows(grammar, call(**dict.fromkeys(names, 1)))
    assert allows(grammar, call(p63=1, p0=1, p129=1, p128=1))
    assert not allows(grammar, call(p63=1)) and not allows(grammar, call(p129=1))


def test_whatever_is_sampled_follows_the_schema():
    schema, rng = Arguments.model_json_schema(), random.Random(0)
    grammar = grammar_of(schema, strict=True)
    for _ in range(25):
        text = sampled_text(grammar.source, rng)
        jsonschema.validate(arguments_in(grammar, text, rng.randint(1, 9)), schema)


def test_functions_with_no_parameters_or_with_any():
    assert arguments_in(grammar_of(None), call(), 1) == {}
    assert not allows(grammar_of(None), call(a=1))
    assert allows(grammar_of({"type": "object", "properties": None, "required": None}), call())
    counts = grammar_of({"type": "object", "additionalProperties": {"type": "integer"}})
    assert allows(counts, call(a=1, b=2)) and not allows(counts, call(a="x"))
    assert arguments_in(counts, call(a=1, b=2), 2) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    "schema, why",
    [({"anyOf": [{}]}, "anyOf cannot be enforced"), ({"properties": {"a>b": {}}}, "has a >")],
)
def test_what_the_form_cannot_express(schema, why):
    with pytest.raises(ChiasmError, match=re.escape(why)):
        grammar_of(schema, strict=True)


def test_thinking_text_and_two_calls_through_the_client(scripted):
    properties = {"city": {"type": "string"}, "days": {"type": "integer"}}
    function = {"name": "f", "parameters": {"properties": properties}, "strict": True}
    tools = [{"type": "function", "function": function}]
    scripted.llm.say(f"Hm</think>\n\nLet me see.\n\n{call(city='12', days=3)}\n{call()}")
    (whole,) = ask(scripted, [user("Hi")], tools=tools, max_tokens=300).choices
    with scripted.client.chat.completions.stream(
        model="m", messages=[user("Hi")], tools=tools
    ) as s:
        (streamed,) = s.get_final_completion().choices
    for choice in (whole, streamed):
        arguments = [json.loads(made.function.arguments) for made in choice.message.tool_calls]
        assert arguments == [{"city": "12", "days": 3}, {}]
        assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
