"""Parts a model's thinking from its answer, as the text streams."""

from chiasm_gateway.generation.detokenizer import safe_length
from chiasm_gateway.prompting.syntax import AFTER_THINKING, THINK_CLOSE, THINK_OPEN, Thinking


class ReasoningParser:
    """An incremental parser of `<think>\\nREASONING\\n</think>\\n\\nANSWER`.

    The tags and the line breaks beside them belong to neither part. Only an answer's first
    characters can open the thinking, and only the first closing tag ends it.
    """

    def __init__(self, start: Thinking) -> None:
        self._state = {"open": "opened", "optional": "undecided", "none": "answer"}[start]
        self._held = ""

    @property
    def thinking(self) -> bool:
        return self._state in ("opened", "thinking")

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns more of the reasoning, and more of the answer."""
        if self._state == "answer":
            return "", text
        self._held += text
        reasoning = ""
        if self._state == "undecided":
            if self._held.startswith(THINK_OPEN):
                self._state, self._held = "opened", self._held.removeprefix(THINK_OPEN)
            elif last or not THINK_OPEN.startswith(self._held):
                self._state = "answer"
        if self._state == "opened" and self._held:
            self._state, self._held = "thinking", self._held.removeprefix("\n")
        if self._state == "thinking":
            reasoning = self._read_thinking(last)
        if self._state == "closed" and (last or not AFTER_THINKING.startswith(self._held)):
            self._state, self._held = "answer", self._held.removeprefix("\n").removeprefix("\n")
        return reasoning, self._take(len(self._held) if self._state == "answer" else 0)

    def close(self) -> str:
        """Ends the thinking from outside. Returns the reasoning that it had held back."""
        self._state = "answer"
        return self._take(len(self._held)).removesuffix("\n")

    def _read_thinking(self, last: bool) -> str:
        if THINK_CLOSE in self._held:
            reasoning, _, self._held = self._held.partition(THINK_CLOSE)
            self._state = "closed"
            return reasoning.removesuffix("\n")
        marks = () if last else (THINK_CLOSE, "\n" + THINK_CLOSE)
        return self._take(safe_length(self._held, marks))

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
