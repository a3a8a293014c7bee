"""Renders a checkpoint's own Jinja chat template, in a sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from chiasm.checkpoint import Checkpoint
from chiasm.errors import ChiasmError, FatalError, invalid
from chiasm.models import ModelSpec

_TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")


class ChatTemplate:
    """Offers what transformers offers a template, so that both write the same prompt."""

    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        self.tokens = tokens
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise FatalError(f"The chat template is broken: {error}.") from None

    @classmethod
    def of(cls, checkpoint: Checkpoint, spec: ModelSpec, choice: str | None) -> "ChatTemplate":
        config = checkpoint.json("tokenizer_config.json")
        source = (
            (choice and Path(choice).read_text())
            or checkpoint.text("chat_template.jinja")
            or checkpoint.json("chat_template.json").get("chat_template")
            or config.get("chat_template")
        )
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise FatalError(f"{checkpoint.name} has no chat template.")
        named = {name: config[name] for name in _TOKEN_NAMES if config.get(name)}
        return cls(
            source, {n: t["content"] if isinstance(t, dict) else t for n, t in named.items()}
        )

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, **self.tokens | variables
            )
        except ChiasmError:
            raise
        except (jinja2.TemplateError, TypeError) as error:
            _refuse(str(error))


def _refuse(message: str) -> NoReturn:
    raise invalid(f"The model's chat template refuses these messages: {message}", "messages")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
