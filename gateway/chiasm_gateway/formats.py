"""Writes `response_format` and `tools` as one grammar, in llguidance's Lark syntax."""

import json
import re

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.limits import MAX_GRAMMAR_BYTES
from chiasm_gateway import calls
from chiasm_gateway.schema import ChatRequest, Function, Json, Request, Tool

# One layout, since a model that is free to add white space may never stop doing so.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEEDS_RESPELLING = re.compile(r"(\\[ -~])|\\?[^ -~]|/")


def grammar_of(request: Request) -> str:
    """Empty if the answer is free text."""
    answer, field = _answer_rule(request), "response_format"
    if isinstance(request, ChatRequest) and (functions := callable_functions(request)):
        grammar, field = _with_calls(request, functions, answer), "tools"
    else:
        grammar = answer and f"start: {answer}"
    if len(grammar) > MAX_GRAMMAR_BYTES:  # it is ASCII
        message = (
            f"{field} makes a grammar of {len(grammar)} bytes; the limit is {MAX_GRAMMAR_BYTES}."
        )
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message, field)
    return grammar


def callable_functions(request: ChatRequest) -> list[Function]:
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise invalid("tool_choice asks for a function that is not in tools.", "tool_choice")
    return [] if choice == "none" else functions


def _answer_rule(request: Request) -> str:
    wanted = request.response_format
    if wanted.type == "json_object":
        return _json({"type": "object"}, strict=True)
    if wanted.type == "json_schema" and wanted.json_schema:
        return _json(wanted.json_schema.schema_, strict=wanted.json_schema.strict)
    if wanted.type == "regex_schema":
        return f"/{_NEEDS_RESPELLING.sub(_respelled, wanted.regex_schema or '')}/"
    return ""


def _respelled(found: re.Match[str]) -> str:
    """For a regex between Lark's slashes, in ASCII. Rust's \\d would take any script's digits."""
    if found[1]:
        return {"\\d": "[0-9]", "\\D": "[^0-9]"}.get(found[1], found[1])
    return f"\\x{{{ord(found[0][-1]):x}}}"


def _json(schema: Json, *, strict: bool) -> str:
    options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options}, separators=(",", ":"))


def _with_calls(request: ChatRequest, functions: list[Function], answer: str) -> str:
    text = json.dumps
    several = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
    more = f"({text(calls.BETWEEN + calls.OPEN)} call)*" if several else ""
    if request.tool_choice != "auto":
        rules = [f"start: {text(calls.OPEN)} calls"]
    elif answer:
        rules = [f"start: answer | {text(calls.OPEN)} calls", f"answer: {answer}"]
    else:
        rules = [
            "start: TEXT | lead_in calls",
            f"lead_in[lazy]: TEXT {text(calls.OPEN)}",
            "TEXT: /(?s:.*)/",
        ]
    choices = " | ".join(
        f"{text(calls.BEFORE_NAME + function.name + calls.BEFORE_ARGUMENTS)} arguments_{n}"
        for n, function in enumerate(functions)
    )
    rules += [f"calls: call {more}", f"call: ({choices}) {text(calls.CLOSE)}"]
    for n, function in enumerate(functions):
        schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        rules.append(f"arguments_{n}: {_json(schema, strict=function.strict)}")
    return "\n".join(rules)
