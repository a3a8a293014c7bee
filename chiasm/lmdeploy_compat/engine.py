"""The classes that configure a pipeline's services, and their translation into settings."""

import dataclasses
import json
import os
import warnings
from collections.abc import Set
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import typer

from chiasm.core.errors import FatalError
from chiasm.options import (
    CommonOptions,
    ComputeOptions,
    EncoderOptions,
    GatewayOptions,
    LauncherOptions,
    LlmOptions,
    lmdeploy,
)
from chiasm.options.command import app_of
from chiasm.options.declaring import as_argument
from chiasm.options.gateway import ReasoningParser
from chiasm.options.serve import ServeOptions
from chiasm.runtime.launcher import DeploymentSettings

_GROUPS = (CommonOptions, ComputeOptions, EncoderOptions, LlmOptions, LauncherOptions, ServeOptions)
_OPTIONS = {field.name for group in _GROUPS for field in dataclasses.fields(group)}


class _EngineConfig(SimpleNamespace):
    """LMDeploy's engine settings. None leaves a choice to Chiasm.

    `others` are LMDeploy's other fields, or our own options.
    """

    def __init__(
        self,
        *,
        tp: int = 1,
        session_len: int | None = None,
        max_batch_size: int | None = None,
        cache_max_entry_count: float = 0.8,
        enable_prefix_caching: bool | None = None,
        dtype: str = "auto",
        **others: Any,
    ) -> None:
        _check_names(others, lmdeploy.NAMES | _OPTIONS | {"model_name"})
        super().__init__(
            tp=tp,
            session_len=session_len,
            max_batch_size=max_batch_size,
            cache_max_entry_count=cache_max_entry_count,
            enable_prefix_caching=enable_prefix_caching,
            dtype=dtype,
            **others,
        )


class TurbomindEngineConfig(_EngineConfig):
    """Engine settings. Chiasm has one engine, so `PytorchEngineConfig` is the same."""


class PytorchEngineConfig(_EngineConfig):
    """Engine settings. Chiasm has one engine, so `TurbomindEngineConfig` is the same."""


@dataclass
class VisionConfig:
    """LMDeploy's vision settings, which have no effect.

    The encoder sizes its own batches, and any thread may call a pipeline.
    """

    max_batch_size: int = 1
    thread_safe: bool = False


@dataclass
class ChatTemplateConfig:
    """The choice of a chat template.

    `model_name` is a template's name or a Jinja file, and `meta_instruction` the system prompt.
    """

    model_name: str | None = None
    _: KW_ONLY
    meta_instruction: str | None = None
    stop_words: list[str] | None = None
    capability: str | None = None
    model_path: str | None = None

    @classmethod
    def from_json(cls, file_or_string: str | os.PathLike[str]) -> Self:
        text, config = os.fspath(file_or_string), cls()
        is_json = text.lstrip().startswith("{")
        vars(config).update(json.loads(text if is_json else Path(text).read_bytes()))
        return config


def check_template(config: ChatTemplateConfig) -> None:
    """Refuses other attributes: they are LMDeploy's role markers, which change the prompt."""
    known = {field.name for field in dataclasses.fields(config)}
    others = [name for name, value in vars(config).items() if name not in known and value]
    if others or config.capability not in (None, "chat"):
        raise ValueError(
            f"ChatTemplateConfig.{(others or ['capability'])[0]} is not supported. Write the "
            "template in Jinja, and give its file as model_name."
        )


def settings_of(model: str, options: dict[str, Any], template: str | None) -> DeploymentSettings:
    """A pipeline's options as settings, checked by the command line's own parser."""
    try:
        ours = lmdeploy.translate(options, str, warn)
    except FatalError as error:
        raise ValueError(str(error)) from None
    parser_name = ours.pop("reasoning_parser", None)
    reasoning = ReasoningParser(parser_name) if parser_name else None
    _check_names(ours, _OPTIONS)
    found: list[DeploymentSettings] = []

    def keep(
        common: CommonOptions,
        compute: ComputeOptions,
        encoder: EncoderOptions,
        llm: LlmOptions,
        launcher: LauncherOptions,
        serve: ServeOptions,
    ) -> None:
        gateway = GatewayOptions(chat_template=template, reasoning_parser=reasoning)
        found.append(
            DeploymentSettings(model, common, compute, encoder, llm, gateway, launcher, serve=serve)
        )

    parser = typer.main.get_command(app_of(keep))
    arguments = [as_argument(name, value) for name, value in ours.items()]
    try:
        with parser.make_context("pipeline", arguments) as context:
            parser.invoke(context)
    except typer.BadParameter as error:
        raise ValueError(error.format_message()) from None
    return found[0]


def warn(message: str) -> None:
    """All warnings come from this line, so that Python shows each message only once."""
    warnings.warn(message, stacklevel=1)


def _check_names(given: dict[str, Any], known: Set[str]) -> None:
    if unknown := given.keys() - known:
        raise TypeError(f"{min(unknown)!r} is not an option of a pipeline.")
