"""Renders a chat template: the checkpoint's, a built-in one or the operator's, in a sandbox."""

import dataclasses
import functools
import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, get_args

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from chiasm.core.errors import ChiasmError, FatalError, invalid
from chiasm.models import ModelSpec
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer import named_token, opening
from chiasm_gateway.prompting import syntax
from chiasm_gateway.prompting.conversation import Effort, Role
from chiasm_gateway.prompting.named_templates import NAMED_TEMPLATES, NamedTemplate
from chiasm_gateway.validation import Json

_TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_CHOICES = f"--chat-template takes a Jinja file, or one of {', '.join(NAMED_TEMPLATES)}."
_PROBE = "Probe"


class ChatTemplate:
    """A compiled chat template. It gets what transformers gives one, and writes the same prompt.

    Templates declare nothing about themselves, so this class learns what one can do by rendering
    small conversations with it.
    """

    def __init__(self, source: str, tokens: dict[str, str], placeholder: str) -> None:
        self.tokens = tokens
        # The special tokens that a tokenizer must have for this template.
        self.required_tokens: list[str] = []
        self._placeholder = placeholder
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise FatalError(f"The chat template is broken: {error}.") from None
        # The names that it reads.
        self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        # For each role, whether its content may be a string, and whether a list of parts.
        self._forms: dict[str, tuple[bool, bool]] = {}
        for role in ("user", "system", "assistant", "tool"):
            self._forms[role] = self._probe_forms(role)

    @staticmethod
    def of(checkpoint: Checkpoint, spec: ModelSpec, choice: str | None) -> "ChatTemplate":
        """`choice` is a built-in template's name, or a Jinja file."""
        tokens = {name: text for name in _TOKEN_NAMES if (text := named_token(checkpoint, name))}
        name, own = choice or spec.template, _own_source(checkpoint)
        if name in NAMED_TEMPLATES:
            named = NAMED_TEMPLATES[name]
            if spec.system_message is not None and not choice:
                named = dataclasses.replace(named, system=spec.system_message)
            with_tools = ChatTemplate(own, tokens, spec.placeholder) if "tools" in own else None
            return _BuiltIn(named, opening(checkpoint), tokens, spec.placeholder, with_tools)
        if choice:
            return ChatTemplate(_read_file(choice), tokens, spec.placeholder)
        if name or not own:
            problem = f"names the unknown chat template {name}" if name else "has no chat template"
            raise FatalError(f"{checkpoint.name} {problem}. {_CHOICES}")
        return ChatTemplate(own, tokens, spec.placeholder)

    def render(self, messages: list[Json], **variables: Any) -> str:
        """Each message's content is a string, or a list of text, image and video parts."""
        return self._render([self._in_readable_form(message) for message in messages], variables)

    @functools.cached_property
    def tool_syntax(self) -> syntax.ToolSyntax | None:
        """How it tells the model to call tools. None if in no way that Chiasm can read."""
        function = {"name": "probe", "description": "", "parameters": {}}
        text = self._try(tools=[{"type": "function", "function": function}])
        if syntax.CALL_OPEN not in text:
            return None
        if syntax.XML_PARAMETER_OPEN in text:
            return "xml"
        return "json" if '"arguments"' in text else None

    @functools.cached_property
    def model_opens_thinking(self) -> bool:
        """Whether thinking is turned off by closing it in the prompt, as in Qwen3.

        Such a model writes the opening tag itself, wherever the prompt has neither tag.
        """
        return self._try(enable_thinking=False).rstrip().endswith(syntax.THINK_CLOSE)

    @functools.cached_property
    def shows_later_system_messages(self) -> bool:
        """Qwen3.5's template refuses one that is not the first message, and Qwen3-VL's drops it."""
        user = {"role": "user", "content": "Hi"}
        try:
            return _PROBE in self.render([user, {"role": "system", "content": _PROBE}, user])
        except ChiasmError:
            return False

    @functools.cached_property
    def image_text(self) -> str:
        """What it writes for an image: the placeholder, and any tags around it."""
        text = self._text_of_part("image")
        return text if text.count(self._placeholder) == 1 else self._placeholder

    @functools.cached_property
    def video_text(self) -> str:
        """What it writes for a video, if anything."""
        return self._text_of_part("video")

    def _text_of_part(self, kind: str) -> str:
        parts = [_text_part("Before"), {"type": kind}, _text_part("After")]
        return self._try(parts).partition("Before")[2].rpartition("After")[0].strip()

    def nearest_effort(self, effort: Effort) -> Effort:
        """The nearest `reasoning_effort` that it accepts; of two as near, the greater."""
        levels = get_args(Effort)
        accepted = self._efforts or [effort]
        return min(
            accepted, key=lambda level: abs(levels.index(level) - levels.index(effort) - 0.1)
        )

    @functools.cached_property
    def _efforts(self) -> list[Effort]:
        levels = get_args(Effort)[1:]
        return [effort for effort in levels if self._try(reasoning_effort=effort)]

    def _try(self, content: str | list[Json] = "Hi", **variables: Any) -> str:
        """The prompt for one user message. Empty if the template refuses."""
        try:
            return self.render([{"role": "user", "content": content}], **variables)
        except ChiasmError:
            return ""

    def _render(self, messages: list[Json], variables: Json) -> str:
        defaults = {"messages": messages, "add_generation_prompt": True, "documents": None}
        try:
            return self._template.render(defaults | self.tokens | variables)
        except (ChiasmError, RecursionError, MemoryError):
            raise
        except Exception as error:  # a template is code, and may fail in any way on odd messages
            _refuse(str(error))

    def _probe_forms(self, role: Role) -> tuple[bool, bool]:
        """Given the wrong form, a template fails, drops the text, or prints Python's list."""
        user = [self._in_readable_form({"role": "user", "content": "Hi"})] if self._forms else []
        before, after = {
            "user": ([], []),
            "system": ([], user),
            "assistant": (user, user),
            "tool": (user, []),
        }[role]

        def reads(content: str | list[Json]) -> bool:
            try:
                prompt = self._render([*before, {"role": role, "content": content}, *after], {})
            except ChiasmError:
                return False
            return _PROBE in prompt and repr(_PROBE) not in prompt

        forms = reads(_PROBE), reads([_text_part(_PROBE)])
        return forms if any(forms) else self._forms.get("user", (True, False))

    def _in_readable_form(self, message: Json) -> Json:
        content, (reads_string, reads_parts) = message["content"], self._forms[message["role"]]
        if isinstance(content, str):
            return message if reads_string else message | {"content": [_text_part(content)]}
        return message if reads_parts else message | {"content": self._joined(content)}

    def _joined(self, parts: list[Json]) -> str:
        pieces = []
        for before, part in zip([{}, *parts], parts, strict=False):
            if part.get("text") and before.get("text"):
                pieces.append("\n")
            pieces.append(part.get("text", f"{self._placeholder}\n"))
        return "".join(pieces)


class _BuiltIn(ChatTemplate):
    """A template of `named_templates`. These have no tools, so tools use the checkpoint's own."""

    def __init__(
        self,
        named: NamedTemplate,
        opening: str,
        tokens: dict[str, str],
        placeholder: str,
        with_tools: ChatTemplate | None,
    ) -> None:
        super().__init__(named.source(opening), tokens | {"eos_token": named.end}, placeholder)
        self.required_tokens = [named.end]
        self.variables |= with_tools.variables if with_tools else set()
        self._named = named
        self._with_tools = with_tools

    def render(self, messages: list[Json], **variables: Any) -> str:
        if self._named.pictures_first:
            messages = list(map(_with_pictures_first, messages))
        if self._named.system and all(message["role"] != "system" for message in messages[:1]):
            messages = [{"role": "system", "content": self._named.system}, *messages]
        if self._with_tools and (
            variables.get("tools") or any("tool_calls" in m for m in messages)
        ):
            return self._with_tools.render(messages, **variables)
        return super().render(messages, **variables)


class _Generation(jinja2.ext.Extension):
    """transformers' `{% generation %}` block, which marks text for training and changes none."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _with_pictures_first(message: Json) -> Json:
    content = message["content"]
    if isinstance(content, str) or any("text" in part for part in content[1:]):
        return message
    return message | {"content": content[1:] + content[:1]}


def _own_source(checkpoint: Checkpoint) -> str:
    source = (
        checkpoint.text("chat_template.jinja")
        or checkpoint.json("chat_template.json").get("chat_template")
        or checkpoint.json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return str(source or "")


def _read_file(choice: str) -> str:
    try:
        source = Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FatalError(f"Cannot read the chat template {choice!r}: {error}. {_CHOICES}") from None
    if choice.endswith(".json") or "messages" not in source:
        raise FatalError(f"{choice} is not a Jinja template that reads `messages`. {_CHOICES}")
    return source


def _refuse(message: str) -> NoReturn:
    raise invalid(f"The model's chat template refuses these messages: {message}", "messages")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
