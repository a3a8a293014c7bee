"""Reads tool calls out of an answer, as it streams.

The syntax is that of Hermes and Qwen templates. A grammar holds the model to it, so there is no
malformed call to recover from.
"""

import re
import secrets
from dataclasses import dataclass

from chiasm_gateway.detokenizer import safe_length

OPEN = "<tool_call>"
BEFORE_NAME = '\n{"name": "'
BEFORE_ARGUMENTS = '", "arguments": '
# Arguments hold no raw line break, so this cannot occur in them.
CLOSE = "}\n</tool_call>"
BETWEEN = "\n"

_OPENING = re.compile(f"{BETWEEN}?{OPEN}")
_HEAD = re.compile(
    f'{_OPENING.pattern}{re.escape(BEFORE_NAME)}([^"]+){re.escape(BEFORE_ARGUMENTS)}'
)


@dataclass(slots=True)
class CallDelta:
    """More of a call's arguments. Only its first piece has the id and the name."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


class CallReader:
    """Without `after_text`, an answer is either text or calls, whatever its text may quote."""

    def __init__(self, *, after_text: bool) -> None:
        self._count = 0
        self._after_text = after_text
        self._held = ""
        self._state = "text"

    @property
    def complete(self) -> bool:
        """Whether there are calls, and the last is whole."""
        return self._state == "head" and self._count > 0

    def push(self, text: str, *, last: bool) -> tuple[str, list[CallDelta]]:
        self._held += text
        content = self._read_text(last) if self._state in ("text", "only text") else ""
        deltas = []
        while self._state in ("head", "arguments") and (delta := self._read_call(last)):
            deltas.append(delta)
        return content, deltas

    def _read_text(self, last: bool) -> str:
        if (
            self._state == "text"
            and not self._after_text
            and not OPEN.startswith(self._held[: len(OPEN)])
        ):
            self._state = "only text"
        if self._state == "text" and (opening := _OPENING.search(self._held)):
            self._state = "head"
            return self._take(opening.start())
        marks = () if last or self._state == "only text" else (OPEN, BETWEEN + OPEN)
        return self._take(safe_length(self._held, marks))

    def _read_call(self, last: bool) -> CallDelta | None:
        delta = CallDelta(self._count - 1)
        if self._state == "head":
            if not (head := _HEAD.match(self._held)):
                return None
            self._take(head.end())
            delta = CallDelta(self._count, id=f"call_{secrets.token_hex(12)}", name=head[1])
            self._count, self._state = self._count + 1, "arguments"
        if CLOSE in self._held:
            delta.arguments, _, self._held = self._held.partition(CLOSE)
            self._state = "head"
            return delta
        cut = safe_length(self._held, [CLOSE])
        # If the answer was cut short at a lone brace, that brace is taken for the arguments' own.
        delta.arguments = self._take(cut + (last and self._held[cut:] == "}"))
        return delta if delta.arguments or delta.name else None

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
