"""Keeps control tokens that a client typed, such as <|im_end|>, from acting as control tokens."""

import re
import threading
from typing import Any

from chiasm.core.errors import invalid
from chiasm.models.tokenizer import Tokenizer

# Put between the characters of a typed control token, so that it is not recognised in the rendered
# prompt. A client cannot send this lone surrogate, because such text is refused.
_BREAK = "\ud800"
# Threads that tokenize at once fight over the gateway's one malloc arena: eight long prompts then
# take 0.9 s in place of 0.2. So they take turns, and short texts have a queue of their own.
SHORT_CHARACTERS = 32 << 10


class ControlTokens:
    """Escapes a client's text before the template sees it, and tokenizes the rendered prompt."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        controls = sorted(tokenizer.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self._beginnings = {text[:n] for text in controls for n in range(1, len(text))}
        self._longest = max(map(len, controls), default=0)
        self._short_turn, self._long_turn = threading.Lock(), threading.Lock()

    def escape(self, text: str) -> str:
        check_unicode(text, "messages")
        text = self._control.sub(lambda match: _BREAK.join(match[0]), text)
        # A control token could also begin here and end in the next part.
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start:] in self._beginnings:
                return text[:start] + "".join(character + _BREAK for character in text[start:])
        return text

    def escape_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_json(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value

    def encode(self, text: str) -> list[int]:
        """Control tokens become their ids, unless they were escaped."""
        pieces: list[str | int] = [
            self._tokenizer.controls[piece] if index % 2 else piece.replace(_BREAK, "")
            for index, piece in enumerate(self._control.split(text))
            if piece
        ]
        with self._short_turn if len(text) <= SHORT_CHARACTERS else self._long_turn:
            return self._tokenizer.encode(pieces)


def check_unicode(text: str, param: str) -> None:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise invalid("The text holds a lone surrogate, which is not Unicode.", param)
