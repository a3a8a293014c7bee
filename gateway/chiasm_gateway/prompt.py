"""From messages to token ids, with a span for each run of image rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from chiasm.core import images
from chiasm.core.errors import ChiasmError, Code, FatalError, invalid
from chiasm.core.generation import Image, Span
from chiasm.core.limits import MAX_TEXT_CHARACTERS
from chiasm.models import ModelSpec, TilePlan
from chiasm.models.tokenizer import Tokenizer
from chiasm_gateway import calls
from chiasm_gateway.schema import Json
from chiasm_gateway.template import ChatTemplate

# Put inside a control token that a user typed, so that it is not recognised in the rendered
# prompt. A lone surrogate cannot come from the user, because such text is refused.
_BREAK = "\ud800"
# LMDeploy's way to place an image. The layout brings its own <img>.
_MARK = re.compile("<img><IMAGE_TOKEN></img>|<IMAGE_TOKEN>")
_OWN_VARIABLES = ("add_generation_prompt", "messages", "self", "tools")

# Image, first row, rows.
_Run = tuple[int, int, int]


@dataclass(frozen=True)
class Message:
    role: str
    parts: Sequence[str | Image]
    # `tool_calls` or `tool_call_id`, as templates read them.
    fields: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    images: list[Image] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    # Each image's columns and rows of tiles.
    grids: list[tuple[int, int]] = field(default_factory=list)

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
        for token in template.required_tokens + ([spec.placeholder] if spec.vision else []):
            if token not in controls:
                raise FatalError(
                    f"The tokenizer lacks the special token {token}, which the model or its chat "
                    "template needs."
                )
        self._has_tools = self._writes_tools()

    def build(
        self, messages: Sequence[Message], tools: Sequence[Json] = (), variables: Json | None = None
    ) -> Prompt:
        """`variables` are the client's, for the template."""
        if (tools or any("tool_calls" in m.fields for m in messages)) and not self._has_tools:
            message = f"The model's chat template has no tools in the {calls.OPEN} syntax."
            raise invalid(f"{message} --chat-template can give it another.", "tools")
        if taken := (variables or {}).keys() & {*_OWN_VARIABLES, *self._template.tokens}:
            raise invalid(f"The variable {min(taken)} cannot be set.", "chat_template_kwargs")
        parts = [part for message in messages for part in message.parts]
        _check_length((part for part in parts if isinstance(part, str)), "messages")
        pictures = [part for part in parts if isinstance(part, Image)]
        text = self._template.render(
            [self._for_template(message) for message in messages],
            tools=self._defuse_json(list(tools)) or None,
            **self._defuse_json(variables or {}),
        )
        _check_length([text], "messages")
        plans = [self._plan(index, picture) for index, picture in enumerate(pictures)]
        text, runs = self._lay_out(text, plans)
        ids, spans = self._expand(self._encode(text), runs)
        return Prompt(ids, pictures, spans, [(p.grid_columns, p.grid_rows) for p in plans])

    def build_raw(self, prompts: Sequence[str | list[int]]) -> list[Prompt]:
        """With no template, the client writes the control tokens itself."""
        texts = [_unicode(prompt, "prompt") for prompt in prompts if isinstance(prompt, str)]
        _check_length(texts, "prompt")
        return [Prompt(self._encode_raw(p) if isinstance(p, str) else p) for p in prompts]

    def spellings(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's ids at the start of a text, and after a space."""
        texts = {space + word.lstrip() for word in words if word.strip() for space in ("", " ")}
        texts |= {word for word in words if word.isspace()}
        return [ids for text in sorted(texts) if (ids := self._tokenizer.encode([text]))]

    def _writes_tools(self) -> bool:
        tool = {
            "type": "function",
            "function": {"name": "probe", "description": "", "parameters": {}},
        }
        try:
            text = self._template.render(
                [self._for_template(Message("user", ["Hi"]))], tools=[tool]
            )
        except ChiasmError:
            return False
        return calls.OPEN in text and '"arguments"' in text

    def _encode_raw(self, text: str) -> list[int]:
        ids, prefix = self._encode(text), self._tokenizer.prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def _encode(self, text: str) -> list[int]:
        pieces: list[str | int] = [
            self._tokenizer.controls[piece] if index % 2 else piece.replace(_BREAK, "")
            for index, piece in enumerate(self._control.split(text))
            if piece
        ]
        return self._tokenizer.encode(pieces)

    def _for_template(self, message: Message) -> Json:
        texts = [part for part in message.parts if isinstance(part, str)]
        marks = sum(text.count("<IMAGE_TOKEN>") for text in texts)
        if marks and message.role == "user" and self._spec.vision:
            if marks != (count := len(message.parts) - len(texts)):
                problem = (
                    f"A message has {marks} <IMAGE_TOKEN> and {count} images. They must match."
                )
                raise invalid(problem, "messages")
            placed = (self._spec.placeholder.join(map(self._defuse, _MARK.split(t))) for t in texts)
            content = [{"type": "text", "text": text} for text in placed]
        else:
            content = [
                {"type": "image"}
                if isinstance(part, Image)
                else {"type": "text", "text": self._defuse(part)}
                for part in message.parts or [""]
            ]
        return {"role": message.role, "content": content, **self._defuse_json(message.fields)}

    def _defuse_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defuse_json(item) for item in value]
        return self._defuse(value) if isinstance(value, str) else value

    def _defuse(self, text: str) -> str:
        text = self._control.sub(lambda match: _BREAK.join(match[0]), _unicode(text, "messages"))
        # A control token could also begin here and end in the next part.
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start:] in self._beginnings:
                return text[:start] + "".join(character + _BREAK for character in text[start:])
        return text

    def _plan(self, index: int, picture: Image) -> TilePlan:
        if self._spec.vision is None:
            raise invalid("This model reads text only, and the request has an image.", "messages")
        try:
            size = images.upright_size(picture.data)
        except ChiasmError as error:
            raise error.about_image(index) from None
        return self._spec.vision.tiler.plan(*size, picture.limits)

    def _lay_out(self, text: str, plans: list[TilePlan]) -> tuple[str, list[_Run]]:
        """Returns the text with one placeholder per span, and each span's rows."""
        if not (plans and self._spec.vision):
            return text, []
        laid_out, *following = text.split(self._spec.placeholder)
        if len(following) != len(plans):
            raise invalid(
                f"The model's chat template placed {len(following)} of the {len(plans)} images. "
                "Put images in user messages.",
                "messages",
            )
        runs = []
        for index, (plan, after) in enumerate(zip(plans, following, strict=True)):
            layout, lengths = self._spec.vision.tiler.layout(plan)
            laid_out += layout + after
            runs += [(index, sum(lengths[:n]), length) for n, length in enumerate(lengths)]
        return laid_out, runs

    def _expand(self, short: list[int], runs: list[_Run]) -> tuple[list[int], list[Span]]:
        ids: list[int] = []
        spans, done = [], 0
        for image, row_start, length in runs:
            at = short.index(self._tokenizer.controls[self._spec.placeholder], done)
            ids += short[done:at]
            spans.append(Span(image, row_start, len(ids), length))
            ids += [short[at]] * length
            done = at + 1
        return ids + short[done:], spans


def _unicode(text: str, param: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise invalid("The text holds a lone surrogate, which is not Unicode.", param)
    return text


def _check_length(texts: Iterable[str], param: str) -> None:
    """Tokenizing takes hundreds of bytes of memory for each character."""
    if (length := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        message = f"The text has {length} characters; the limit is {MAX_TEXT_CHARACTERS}."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message, param)
