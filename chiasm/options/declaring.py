"""Declares options, and writes them back as arguments."""

import dataclasses
import math
from typing import Any

import typer


def option(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


def positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter("must be a finite number above 0")
    return value


def share(value: float) -> float:
    if not 0 < value < 1:
        raise typer.BadParameter("must lie between 0 and 1; --kv-cache-tokens sets an exact size")
    return value


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_argument(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={value}"


def to_arguments(*groups: Any) -> list[str]:
    """The command-line arguments that rebuild these groups in another process."""
    return [
        as_argument(field.name, value)
        for group in groups
        for field in dataclasses.fields(group)
        if (value := getattr(group, field.name)) != field.default
    ]
