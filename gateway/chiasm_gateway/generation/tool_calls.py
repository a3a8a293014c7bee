"""Reads tool calls out of an answer, as it streams.

A grammar holds the model to the syntax, so there is no malformed call to recover from.
"""

import abc
import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from chiasm_gateway.generation.detokenizer import safe_length
from chiasm_gateway.prompting import syntax
from chiasm_gateway.prompting.grammars import Grammar
from chiasm_gateway.prompting.xml_tools import Parameter, Signature

# Templates put one or two line breaks before a call.
_OPENINGS = [breaks * "\n" + syntax.CALL_OPEN for breaks in range(3)]
_OPENING = re.compile(f"\n?\n?{syntax.CALL_OPEN}")
_PARAMETER = re.compile(f"{syntax.XML_PARAMETER_OPEN}([^>]+){syntax.XML_AFTER_NAME}")


@dataclass(slots=True)
class CallDelta:
    """More of a call's arguments, as JSON text. Only a call's first delta has its id and name."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


def _head(before_name: str, after_name: str) -> re.Pattern[str]:
    name = "([A-Za-z0-9_.-]+)"
    return re.compile(_OPENING.pattern + re.escape(before_name) + name + re.escape(after_name))


class CallParser(abc.ABC):
    """An incremental parser of text that is followed by calls.

    Without `after_text`, an answer is either text or calls, whatever tags its text may quote.
    """

    # All of a call that comes before its arguments.
    _HEAD: ClassVar[re.Pattern[str]]

    def __init__(self, *, after_text: bool) -> None:
        self._count = 0
        self._after_text = after_text
        self._held = ""
        self._state = "text"
        self._name = ""

    @staticmethod
    def of(grammar: Grammar) -> "CallParser | None":
        if grammar.tool_syntax == "xml":
            return XmlCallParser(grammar.signatures, after_text=grammar.text_before_calls)
        return JsonCallParser(after_text=grammar.text_before_calls) if grammar.tool_syntax else None

    @property
    def complete(self) -> bool:
        """Whether there are calls, and the last is whole."""
        return self._state == "head" and self._count > 0

    def push(self, text: str, *, last: bool) -> tuple[str, list[CallDelta]]:
        """Returns more of the text, and more of the calls."""
        self._held += text
        content = self._read_text(last) if self._state in ("text", "only text") else ""
        deltas = []
        while self._state in ("head", "arguments") and (delta := self._read_call(last)):
            deltas.append(delta)
        return content, deltas

    @abc.abstractmethod
    def _read_arguments(self, last: bool) -> tuple[str, bool]:
        """Returns more of the arguments' JSON, and whether the call has ended."""

    def _read_text(self, last: bool) -> str:
        may_be_call = syntax.CALL_OPEN.startswith(self._held[: len(syntax.CALL_OPEN)])
        if self._state == "text" and not (self._after_text or may_be_call):
            self._state = "only text"
        if self._state == "text" and (opening := _OPENING.search(self._held)):
            self._state = "head"
            return self._take(opening.start())
        marks = [] if last or self._state == "only text" else _OPENINGS
        return self._take(safe_length(self._held, marks))

    def _read_call(self, last: bool) -> CallDelta | None:
        delta = CallDelta(self._count - 1)
        if self._state == "head":
            if not (head := self._HEAD.match(self._held)):
                return None
            self._take(head.end())
            delta = CallDelta(self._count, id=f"call_{secrets.token_hex(12)}", name=head[1])
            self._count, self._name = self._count + 1, head[1]
        delta.arguments, ended = self._read_arguments(last)
        self._state = "head" if ended else "arguments"
        return delta if delta.arguments or delta.name or ended else None

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken


class JsonCallParser(CallParser):
    """The parser of calls whose arguments are a JSON object already."""

    _HEAD = _head(syntax.JSON_BEFORE_NAME, syntax.JSON_AFTER_NAME)

    def _read_arguments(self, last: bool) -> tuple[str, bool]:
        if syntax.JSON_CALL_CLOSE in self._held:
            arguments, _, self._held = self._held.partition(syntax.JSON_CALL_CLOSE)
            return arguments, True
        cut = safe_length(self._held, [syntax.JSON_CALL_CLOSE])
        # If the answer was cut short at a lone brace, that brace is taken for the arguments' own.
        return self._take(cut + (last and self._held[cut:] == "}")), False


class XmlCallParser(CallParser):
    """The parser of calls in Qwen3.5's form, which it converts to JSON."""

    _HEAD = _head(syntax.XML_BEFORE_NAME, syntax.XML_AFTER_NAME)

    def __init__(self, signatures: Mapping[str, Signature], *, after_text: bool) -> None:
        super().__init__(after_text=after_text)
        self._signatures = signatures
        # The parameter whose value is being read, and how many the call has had.
        self._parameter: Parameter | None = None
        self._parameters = 0

    def _read_arguments(self, last: bool) -> tuple[str, bool]:
        arguments = ""
        while True:
            if self._parameter:
                arguments += self._read_value(self._parameter)
                if self._parameter:
                    return arguments, False
            elif opening := _PARAMETER.match(self._held):
                self._take(opening.end())
                signature = self._signatures[self._name]
                self._parameter = signature.parameters.get(opening[1], signature.others)
                arguments += ", " if self._parameters else "{"
                arguments += json.dumps(opening[1], ensure_ascii=False) + ": "
                arguments += '"' if self._parameter and _streams(self._parameter) else ""
                self._parameters += 1
            elif self._held.startswith(syntax.XML_CALL_CLOSE):
                self._take(len(syntax.XML_CALL_CLOSE))
                closing, self._parameters = "}" if self._parameters else "{}", 0
                return arguments + closing, True
            else:
                return arguments, False

    def _read_value(self, parameter: Parameter) -> str:
        """A string streams as it comes. Any other value is converted once it is whole."""
        if syntax.XML_PARAMETER_CLOSE in self._held:
            value, _, self._held = self._held.partition(syntax.XML_PARAMETER_CLOSE)
            self._parameter = None
            return parameter.to_json(value)[1 if _streams(parameter) else 0 :]
        if not _streams(parameter):
            return ""
        value = self._take(safe_length(self._held, [syntax.XML_PARAMETER_CLOSE]))
        return parameter.to_json(value)[1:-1]


def _streams(parameter: Parameter) -> bool:
    return parameter.form == "text" and not parameter.nullable
