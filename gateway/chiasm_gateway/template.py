"""Renders a chat template: the checkpoint's, a built-in one or the operator's, in a sandbox."""

import dataclasses
import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from chiasm.checkpoint import Checkpoint
from chiasm.errors import ChiasmError, FatalError, invalid
from chiasm.models import ModelSpec
from chiasm.tokenizer import named_token, opening
from chiasm_gateway.named_templates import NAMED_TEMPLATES, SOURCE

_TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_CHOICES = f"--chat-template takes a Jinja file, or one of {', '.join(NAMED_TEMPLATES)}."


class ChatTemplate:
    """Offers what transformers offers a template, so that both write the same prompt."""

    def __init__(
        self, source: str, tokens: dict[str, str], placeholder: str = "", **constants: Any
    ) -> None:
        self.tokens = tokens
        self._placeholder = placeholder
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now, **constants}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise FatalError(f"The chat template is broken: {error}.") from None
        self._takes_parts = self._reads_parts()

    @classmethod
    def of(cls, checkpoint: Checkpoint, spec: ModelSpec, choice: str | None) -> "ChatTemplate":
        """`choice` is a built-in template's name, or a Jinja file."""
        tokens = {name: text for name in _TOKEN_NAMES if (text := named_token(checkpoint, name))}
        name = choice or spec.template
        if name not in NAMED_TEMPLATES:
            source = _read_file(choice) if choice else _own_source(checkpoint, spec)
            return cls(source, tokens, spec.placeholder)
        named = NAMED_TEMPLATES[name]
        if spec.system_message is not None and not choice:
            named = dataclasses.replace(named, system=spec.system_message)
        constants = dataclasses.asdict(named) | {"opening": opening(checkpoint)}
        return cls(SOURCE, tokens | {"eos_token": named.end}, spec.placeholder, **constants)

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


def _own_source(checkpoint: Checkpoint, spec: ModelSpec) -> str:
    if spec.template is not None:
        raise FatalError(
            f"{checkpoint.name} names the chat template {spec.template!r}, which is not built in. "
            + _CHOICES
        )
    source = (
        checkpoint.text("chat_template.jinja")
        or checkpoint.json("chat_template.json").get("chat_template")
        or checkpoint.json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        raise FatalError(f"{checkpoint.name} has no chat template. {_CHOICES}")
    return str(source)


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
