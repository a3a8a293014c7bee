"""Turns a function that takes option groups into a Typer command."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import typer

from chiasm.core.errors import ChiasmError, FatalError


@contextlib.contextmanager
def showing_errors() -> Iterator[None]:
    try:
        yield
    except (FatalError, ChiasmError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(1) from None


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spreads each dataclass parameter into its fields, and shows our errors as one message."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        group = parameter.annotation
        if isinstance(group, type) and dataclasses.is_dataclass(group):
            groups[name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(function)
    def run(**values: Any) -> None:
        built = {
            name: group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        with showing_errors():
            function(**values, **built)

    keywords = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def app_of(function: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(command(function))
    return app


def run_command(function: Callable[..., None], name: str) -> None:
    app_of(function)(prog_name=name)
