"""The parameters of a tool call in Qwen3.5's XML form.

There a string is written bare, and any other value as JSON, so only the function's schema tells
the string "1" from the number 1. The grammar and the parser both work from the `Signature` here.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from chiasm.core.errors import invalid
from chiasm_gateway.prompting import syntax
from chiasm_gateway.prompting.conversation import Function
from chiasm_gateway.prompting.schemas import (
    enforceable,
    json_rule,
    literal,
    regex_terminal,
    transformed,
)
from chiasm_gateway.validation import Json

# Qwen3.5's template prints these values as Python does, and later templates as JSON does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "$comment"),
    *("readOnly", "writeOnly", "contentMediaType", "example"),
}
_STRING_KEYWORDS = {"type", "enum", "const", "pattern", "minLength", "maxLength", "format"}
_OBJECT_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties"),
    *("$defs", "definitions", "$schema", "$id"),
}
_FORMATS = {"uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"}
# JavaScript reads the dash of [\w-.] as itself, and Rust as a broken range.
_CLASS_THEN_DASH = re.compile(r"(\\[wWdDsS])-|\\.")
_ANY = "/(?s:.*)/"
_MAX_BRANCHES = 256
# The bits of a parametric rule in llguidance.
_RULE_BITS = 64


@dataclass(frozen=True)
class Parameter:
    """How one parameter's value is written."""

    # "text" is a bare string, and "any" is JSON if it parses, else a bare string.
    form: Literal["text", "json", "any"]
    # A Lark terminal for "text" and "any", and the body of a rule for "json".
    grammar: str
    required: bool = False
    # For "text": whether `null` and `None` mean null.
    nullable: bool = False

    def to_json(self, value: str) -> str:
        """The JSON text of a value as the model wrote it."""
        if self.form == "json":
            return _PYTHON_WORDS.get(value, value)
        if self.form == "any":
            try:
                parsed = json.loads(_PYTHON_WORDS.get(value, value))
                text = json.dumps(parsed, ensure_ascii=False, allow_nan=False)
                text.encode()  # an escape may have been a lone surrogate
                return text
            except (ValueError, RecursionError):
                pass
        elif self.nullable and value in ("null", "None"):
            return "null"
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Signature:
    """A function's parameters, in the schema's order."""

    parameters: dict[str, Parameter]
    # How parameters of any name are written, if the schema lists none and allows them.
    others: Parameter | None = None

    @classmethod
    def of(cls, function: Function) -> "Signature":
        if not function.parameters:
            return cls({})
        root = enforceable(function.parameters, strict=function.strict, param="tools")
        top = _followed(root, root)
        listed, required = top.get("properties", {}), top.get("required", [])
        if not (isinstance(listed, dict) and _all_strings(required)):
            raise invalid(f"The parameters of {function.name} are not a JSON schema.", "tools")
        if function.strict and (unknown := top.keys() - _OBJECT_KEYWORDS - _ANNOTATIONS):
            raise invalid(
                f"The keyword {min(unknown):.50} cannot be enforced at the top of "
                f"{function.name}'s parameters, which this model writes one by one.",
                "tools",
            )
        additional = top.get("additionalProperties", True)
        schemas = listed | {name: additional for name in required if name not in listed}
        if any(not name or ">" in name or "\n" in name for name in schemas):
            problem = "is empty, or has a > or a line break, which this model cannot write"
            raise invalid(f"The name of a parameter of {function.name} {problem}.", "tools")
        parameters = {
            name: _parameter(schema, root, required=name in required, strict=function.strict)
            for name, schema in schemas.items()
            if schema is not False
        }
        if schemas or "properties" in top or additional is False:
            return cls(parameters)
        return cls({}, _parameter(additional, root, required=False, strict=function.strict))

    def rules(self, name: str) -> list[str]:
        """Lark rules, of which the one called `name` is the whole of the call's arguments."""
        rules, rest = [], literal(syntax.XML_CALL_CLOSE)
        if self.others:
            rest = f"(/{syntax.XML_PARAMETER_OPEN}[^>\\n]{{1,128}}>\\n/ {name}_any)* {rest}"
            rules += _value_rules(f"{name}_any", self.others)
        listed = list(self.parameters.items())
        for start in reversed(range(0, len(listed), _RULE_BITS)):
            rules += _in_any_order(f"{name}_{start}", listed[start : start + _RULE_BITS], rest)
            rest = f"{name}_{start}::0x0"
        return [f"{name}: {rest}", *rules]


def _in_any_order(name: str, listed: list[tuple[str, Parameter]], rest: str) -> list[str]:
    """A parametric rule, with a bit for each parameter that has been written.

    None comes twice, and `rest` follows once the required ones have come.
    """
    listed = sorted(listed, key=lambda item: not item[1].required)
    required = sum(parameter.required for _, parameter in listed)
    rules, branches = [], [f"{rest} %if is_ones([0:{required}])" if required else rest]
    for n, (key, parameter) in enumerate(listed):
        opening = literal(f"{syntax.XML_PARAMETER_OPEN}{key}{syntax.XML_AFTER_NAME}")
        branches.append(f"{opening} {name}_{n} {name}::set_bit({n}) %if bit_clear({n})")
        rules += _value_rules(f"{name}_{n}", parameter)
    return [f"{name}::_ : {' | '.join(branches)}", *rules]


def _value_rules(name: str, parameter: Parameter) -> list[str]:
    close = literal(syntax.XML_PARAMETER_CLOSE)
    if parameter.form == "json":
        return [f"{name}: ({parameter.grammar}) {close}"]
    # The parser ends a value at the first closing tag, so the value itself must not hold one.
    holds_close = regex_terminal("(?s:.*)\n</parameter>(\n(?s:.*))?")
    return [f"{name}[lazy]: (({parameter.grammar}) & ~{holds_close}) {close}"]


def _parameter(schema: Any, root: Json, *, required: bool, strict: bool) -> Parameter:
    branches = [b for b, _ in zip(_branches(schema, root), range(_MAX_BRANCHES), strict=False)]
    if branches == [{}]:
        return Parameter("any", _ANY, required)
    nullable = {"type": "null"} in branches
    strings = [_string_terminal(branch) for branch in branches if branch != {"type": "null"}]
    if strings and all(strings) and len(branches) < _MAX_BRANCHES:
        words = ['"null"', '"None"'] if nullable else []
        return Parameter("text", " | ".join([*strings, *words]), required, nullable)
    # Strings that only llguidance can check, or that mix with other types, go in quotes.
    words = ['"None"'] if nullable else []
    words += ['"True"', '"False"'] if {"type": "boolean"} in branches else []
    rule = json_rule(_standalone(schema, root), strict=strict)
    return Parameter("json", " | ".join([rule, *words]), required)


def _branches(schema: Any, root: Json, depth: int = 0) -> Iterator[Json]:
    """The alternatives that a schema allows, each of one type and without annotations."""
    node = {k: v for k, v in _followed(schema, root).items() if k not in _ANNOTATIONS}
    kinds = node.get("type")
    if node.keys() == {"anyOf"} and isinstance(node["anyOf"], list) and depth < 4:
        for branch in node["anyOf"]:
            yield from _branches(branch, root, depth + 1)
    elif isinstance(values := node.get("enum"), list) and None in values and len(values) > 1:
        if kinds is None or (isinstance(kinds, list) and "null" in kinds):
            yield {"type": "null"}
        rest = node | {"enum": [value for value in values if value is not None]}
        yield from _branches(rest, root, depth + 1)
    elif isinstance(kinds, list):
        for kind in kinds:
            if kind != "null":
                yield node | {"type": kind}
            elif not node.keys() & {"enum", "const"}:
                yield {"type": "null"}
    else:
        yield node


def _string_terminal(schema: Json) -> str:
    """A Lark terminal for the bare strings that follow the schema. Empty if it cannot be had."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if schema.keys() - _STRING_KEYWORDS or schema.get("type", values and "string") != "string":
        return ""
    conditions = []
    if values is not None:
        if not (values and _all_strings(values)):
            return ""
        conditions.append(f"({' | '.join(map(literal, values))})")
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if type(least) is not int or not (most == "" or type(most) is int):
        return ""
    conditions.append(f"/(?s:.{{{least},{most}}})/")
    if "format" in schema:
        if not (isinstance(name := schema["format"], str) and name in _FORMATS):
            return ""
        conditions.append(regex_terminal(_FORMATS[name]))
    if "pattern" in schema:
        if not (isinstance(schema["pattern"], str) and (whole := _full_match(schema["pattern"]))):
            return ""
        conditions.append(regex_terminal(whole))
    return f"({' & '.join(conditions)})"


def _full_match(pattern: str) -> str:
    """A pattern whose full matches all contain a match of this one. Empty if anchors forbid."""
    core = _CLASS_THEN_DASH.sub(lambda m: f"{m[1]}\\-" if m[1] else m[0], pattern.removeprefix("^"))
    ends = core.endswith("$") and not core.endswith("\\$")
    core = core.removesuffix("$") if ends else core
    if re.search(r"[$^]", re.sub(r"\\.|\[(?:\\.|[^\\\]]){0,1000}\]", "", core)):
        return ""
    # With an anchor at either end, ^a|b would not mean ^(a|b), so nothing may surround the match.
    around = "" if ends or pattern.startswith("^") else "(?s:.*)"
    after = "(?s:.*)" if not ends and "|" not in core else around
    return f"{around}(?:{core}){after}"


def _followed(schema: Any, root: Json) -> Json:
    """What the schema refers to, if it is only a local `$ref`."""
    for _ in range(8):
        if not isinstance(schema, dict):
            return {}
        pointer = schema.get("$ref")
        beside = schema.keys() - _ANNOTATIONS - {"$ref", "$defs", "definitions", "$schema"}
        if beside or not (isinstance(pointer, str) and pointer.startswith("#/")):
            break
        target: Any = root
        for key in unquote(pointer).split("/")[1:]:
            key = key.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            break  # llguidance names the broken reference
        schema = target
    result: Json = schema
    return result


def _standalone(schema: Json, root: Json) -> Json:
    """A property's schema by itself. If it has references, the root goes with it."""
    if '"$ref"' not in json.dumps(schema):
        return schema

    def repoint(node: Json) -> Json:
        if isinstance(pointer := node.get("$ref"), str) and pointer.startswith("#"):
            node["$ref"] = "#/$defs/root" + pointer[1:]
        node.pop("$id", None)
        return node

    return {"allOf": [transformed(schema, repoint)], "$defs": {"root": transformed(root, repoint)}}


def _all_strings(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)
