"""From messages to token ids, with a span for each run of image rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from chiasm import images
from chiasm.errors import ChiasmError, Code, FatalError, invalid
from chiasm.generation import Image, Span
from chiasm.limits import MAX_IMAGES
from chiasm.models import ModelSpec
from chiasm.tokenizer import Tokenizer
from chiasm_gateway.template import ChatTemplate

# Put inside a control token that a user typed, so that it is not recognised in the rendered
# prompt. A lone surrogate cannot come from the user, because such text is refused.
_BREAK = "\ud800"


@dataclass(frozen=True)
class Message:
    role: str
    parts: Sequence[str | Image]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    images: list[Image]
    spans: list[Span]

    @property
    def image_tokens(self) -> int:
        return sum(span.length for span in self.spans)


class PromptBuilder:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._template = template
        controls = sorted(tokenizer.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self._beginnings = {text[:n] for text in controls for n in range(1, len(text))}
        self._longest = max(map(len, controls), default=0)
        if spec.vision and spec.placeholder not in controls:
            raise FatalError(f"The tokenizer lacks the special token {spec.placeholder}.")

    def build(self, messages: Sequence[Message]) -> Prompt:
        pictures = [part for m in messages for part in m.parts if isinstance(part, Image)]
        if len(pictures) > MAX_IMAGES:
            message = f"The request has {len(pictures)} images; the limit is {MAX_IMAGES}."
            raise ChiasmError(Code.REQUEST_TOO_LARGE, message, "messages")
        text = self._template.render([self._for_template(message) for message in messages])
        text, runs = self._lay_out(text, pictures)
        pieces: list[str | int] = [
            self._tokenizer.controls[piece] if index % 2 else piece.replace(_BREAK, "")
            for index, piece in enumerate(self._control.split(text))
            if piece
        ]
        return self._expand(self._tokenizer.encode(pieces), pictures, runs)

    def _for_template(self, message: Message) -> dict[str, Any]:
        content = [
            {"type": "image"}
            if isinstance(part, Image)
            else {"type": "text", "text": self._defuse(part)}
            for part in message.parts or [""]
        ]
        return {"role": message.role, "content": content}

    def _defuse(self, text: str) -> str:
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise invalid("The text holds a lone surrogate, which is not Unicode.", "messages")
        text = self._control.sub(lambda match: _BREAK.join(match[0]), text)
        # A control token could also begin here and end in the next part.
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start:] in self._beginnings:
                return text[:start] + "".join(character + _BREAK for character in text[start:])
        return text

    def _lay_out(self, text: str, pictures: list[Image]) -> tuple[str, list[tuple[int, int, int]]]:
        """Returns the text with one placeholder per span, and (image, first row, rows) for each."""
        if not pictures:
            return text, []
        if self._spec.vision is None:
            raise invalid("This model reads text only, and the request has an image.", "messages")
        laid_out, *following = text.split(self._spec.placeholder)
        if len(following) != len(pictures):
            raise invalid(
                f"The model's chat template placed {len(following)} of the {len(pictures)} images. "
                "Put images in user messages.",
                "messages",
            )
        runs, tiler = [], self._spec.vision.tiler
        for index, (picture, after) in enumerate(zip(pictures, following, strict=True)):
            try:
                size = images.upright_size(picture.data)
            except ChiasmError as error:
                raise error.about_image(index) from None
            layout, lengths = tiler.layout(tiler.plan(*size, picture.max_tiles))
            laid_out += layout + after
            runs += [(index, sum(lengths[:n]), length) for n, length in enumerate(lengths)]
        return laid_out, runs

    def _expand(
        self, short: list[int], pictures: list[Image], runs: list[tuple[int, int, int]]
    ) -> Prompt:
        ids: list[int] = []
        spans, done = [], 0
        for image, row_start, length in runs:
            at = short.index(self._tokenizer.controls[self._spec.placeholder], done)
            ids += short[done:at]
            spans.append(Span(image, row_start, len(ids), length))
            ids += [short[at]] * length
            done = at + 1
        return Prompt(ids + short[done:], pictures, spans)
