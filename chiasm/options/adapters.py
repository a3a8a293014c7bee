"""Reads the value of --lora-modules."""

import json
from collections.abc import Mapping
from typing import Any

import typer

_VLLM_KEYS = {"name", "path", "base_model_name"}


def read_adapters(value: Any) -> dict[str, str]:
    """Each adapter's folder or hub id, by its name. Raises `ValueError`.

    `value` is NAME=PATH, several of those joined by commas, an object from names to paths, vLLM's
    object with a `name` and a `path`, or a list of any of these. Objects and lists may be JSON.
    """
    adapters: dict[str, str] = {}
    for name, path in _pairs(value):
        if not (isinstance(name, str) and isinstance(path, str) and name and path):
            raise ValueError("needs a name and a path for each adapter, as in NAME=PATH")
        if adapters.setdefault(name, path) != path:
            raise ValueError(f"gives the name {name!r} to two adapters")
    return adapters


def check_adapters(text: str | None) -> str | None:
    try:
        read_adapters(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return text


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    if not value:
        return []
    if isinstance(value, list):
        return [pair for item in value for pair in _pairs(item)]
    if isinstance(value, Mapping):
        if not value.keys() >= {"name", "path"}:
            return list(value.items())
        if unknown := sorted(value.keys() - _VLLM_KEYS):
            raise ValueError(f"does not support an adapter's {', '.join(unknown)}")
        return [(value["name"], value["path"])]
    if (text := str(value).strip()).startswith(("{", "[")):
        try:
            return _pairs(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"is not valid JSON: {error}") from None
    return [item.strip().partition("=")[::2] for item in text.split(",")]
