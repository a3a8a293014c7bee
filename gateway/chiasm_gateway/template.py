"""Renders a chat template: the checkpoint's, a built-in one or the operator's, in a sandbox."""

import dataclasses
import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from chiasm.core.errors import ChiasmError, FatalError, invalid
from chiasm.models import ModelSpec
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer import named_token, opening
from chiasm_gateway.named_templates import NAMED_TEMPLATES, NamedTemplate

_TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_CHOICES = f"--chat-template takes a Jinja file, or one of {', '.join(NAMED_TEMPLATES)}."


class ChatTemplate:
    """Offers what transformers offers a template, so that both write the same prompt."""

    def __init__(self, source: str, tokens: dict[str, str], placeholder: str) -> None:
        self.tokens = tokens
        # The special tokens that a tokenizer must have for this template.
        self.required_tokens: list[str] = []
        self._placeholder = placeholder
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise FatalError(f"The chat template is broken: {error}.") from None
        self._takes_parts = self._reads_parts()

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

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Each message's content is a list of text and image parts."""
        if not self._takes_parts:
            messages = [m | {"content": self._flatten(m["content"])} for m in messages]
        return self._render(messages, variables)

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return self._template.render(
                {"messages": messages, "add_generation_prompt": True} | self.tokens | variables
            )
        except ChiasmError:
            raise
        except (jinja2.TemplateError, TypeError) as error:
            _refuse(str(error))

    def _reads_parts(self) -> bool:
        """Given a list, a template that wants a string fails, drops it, or prints Python's form."""
        part = {"type": "text", "text": "Hello"}
        try:
            prompt = self._render([{"role": "user", "content": [part]}], {})
        except ChiasmError:
            return False
        return part["text"] in prompt and str(part) not in prompt

    def _flatten(self, parts: list[dict[str, str]]) -> str:
        return "".join(part.get("text", f"{self._placeholder}\n") for part in parts)


class _BuiltIn(ChatTemplate):
    """These formats have no tools. A chat with tools takes the base model's template, if it has."""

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
        self._system = named.system
        self._with_tools = with_tools

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        if self._system and all(message["role"] != "system" for message in messages[:1]):
            messages = [
                {"role": "system", "content": [{"type": "text", "text": self._system}]},
                *messages,
            ]
        if self._with_tools and (
            variables.get("tools") or any("tool_calls" in m for m in messages)
        ):
            return self._with_tools.render(messages, **variables)
        return super().render(messages, **variables)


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
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
