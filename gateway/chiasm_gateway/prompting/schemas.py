"""Writes JSON schemas and regular expressions as llguidance takes them."""

import json
import re
from collections.abc import Callable
from typing import Any

from chiasm.core.errors import invalid
from chiasm_gateway.validation import Json

# One layout, since a model that is free to add white space may never stop doing so.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEEDS_RESPELLING = re.compile(r"(\\[ -~])|\\?[^ -~]|/")
# Group 1 is what a finite automaton cannot check: look-around, word boundaries, back-references.
# The other branches skip escapes and character classes, where those signs mean something else.
_IRREGULAR = re.compile(r"(\(\?<?[=!]|\\[bBk1-9])|\\.|\[(?:\\.|[^\\\]]){0,1000}\]", re.DOTALL)

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    f"|(?:0[13578]|1[02])-31)|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_HOURS = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_HOURS}:[0-5][0-9](?:[.][0-9]{{1,9}})?(?:Z|[+-]{_HOURS})"
_N = "[0-9]{1,6}"
_CLOCK = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_CALENDAR = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"
# llguidance's own patterns follow the RFCs, which allow what Python and pydantic cannot parse:
# second 60, year 0, February 29 in any year, and durations of any length.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_CALENDAR}(?:{_CLOCK})?|{_CLOCK}|{_N}W)",
}

# The keywords whose values are schemas, or lists of them, and those that map names to schemas.
_SUBSCHEMAS = {
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    *("propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}


def transformed(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy with `change` applied to every schema in it, but not to data such as a `const`."""
    if isinstance(schema, list):
        return [transformed(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword in _SUBSCHEMAS & copy.keys():
        copy[keyword] = transformed(copy[keyword], change)
    for keyword in _SCHEMA_MAPS & copy.keys():
        if isinstance(named := copy[keyword], dict):
            copy[keyword] = {name: transformed(item, change) for name, item in named.items()}
    return change(copy)


def enforceable(schema: Json, *, strict: bool, param: str) -> Json:
    """The schema without the patterns that llguidance cannot check. With `strict`, they raise."""

    def is_kept(pattern: Any) -> bool:
        if not (isinstance(pattern, str) and any(_IRREGULAR.findall(pattern))):
            return True
        if strict:
            raise invalid(
                f"The pattern {pattern[:200]} cannot be enforced: it has look-around, \\b or a "
                "back-reference. Rewrite it, or leave out strict to pass over it.",
                param,
            )
        return False

    def change(node: Json) -> Json:
        # Clients in typed languages write a keyword that is not set as null.
        node = {key: value for key, value in node.items() if value is not None or key == "const"}
        if not is_kept(node.get("pattern")):
            del node["pattern"]
        if isinstance(by_pattern := node.get("patternProperties"), dict):
            node["patternProperties"] = {p: item for p, item in by_pattern.items() if is_kept(p)}
        if isinstance(name := node.get("format"), str) and name in FORMAT_PATTERNS:
            pattern = {"pattern": f"^{FORMAT_PATTERNS[node.pop('format')]}$"}
            if "pattern" not in node:
                node |= pattern
            elif isinstance(others := node.get("allOf", []), list):
                node["allOf"] = [*others, pattern]
        return node

    result: Json = transformed(schema, change)
    return result


def json_rule(schema: Json, *, strict: bool) -> str:
    """The body of a Lark rule for JSON that follows an `enforceable` schema."""
    options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options}, separators=(",", ":"))


def regex_terminal(pattern: str) -> str:
    """The pattern between Lark's slashes, in ASCII."""
    return f"/{_NEEDS_RESPELLING.sub(_respelled, pattern)}/"


def literal(text: str) -> str:
    """A Lark string."""
    return json.dumps(text)


def _respelled(found: re.Match[str]) -> str:
    if found[1]:  # Rust's \d would take any script's digits
        return {"\\d": "[0-9]", "\\D": "[^0-9]"}.get(found[1], found[1])
    return f"\\x{{{ord(found[0][-1]):x}}}"
